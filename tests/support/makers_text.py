"""Exports a reranker, and saves what the makers' own code gives for some text. Runs beside PyTorch."""
# ruff: noqa: RUF001

import json
import shutil
import sys
import warnings
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

ENCODER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    *("The cat sat on the mat.", "Interest rates rose by 0.25% in March.", "a", "", "SHOUTING!!!"),
    *("   spaces around,\ta tab\nand a new line  ", "def add(a, b): return a + b  # [SEP] [CLS]"),
    *("Où est la bibliothèque, s'il vous plaît ?", "Die Straße ist wegen Überflutung gesperrt."),
    *("Сегодня в Москве идёт снег.", "Η γάτα κοιμάται στον ήλιο.", "今天天气很好，我们去公园吧。"),
    *("東京駅までの行き方を教えてください。", "오늘 저녁에 무엇을 먹을까요?", "القطة نائمة على الأريكة."),
    *("החתול ישן על הספה.", "मुझे किताबें पढ़ना पसंद है।", "วันนี้อากาศร้อนมาก", "🙂", "Launch day 🚀 went well"),
    " ".join(f"On day {day} the ship sailed further north through the ice." for day in range(200)),
]
PAIRS = [(query, text) for query in ("Where did the cat sit?", "Какая погода в Москве?") for text in TEXTS]
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


def main(folder):
    (folder / "reranker").mkdir(parents=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copyfile(hf_hub_download(RERANKER, name), folder / "reranker" / name)
    tokenizer = AutoTokenizer.from_pretrained(RERANKER)
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER).eval()
    scores = [
        model(**tokenizer([q], [t], truncation=True, return_tensors="pt")).logits.item() for q, t in PAIRS
    ]
    example = tokenizer(TEXTS[:3], TEXTS[:3], padding=True, return_tensors="pt")
    axes = {name: {0: "N", 1: "S"} for name in INPUTS} | {"logits": {0: "N"}}
    ports = {"input_names": INPUTS, "output_names": ["logits"], "dynamic_axes": axes}
    path = folder / "reranker" / "model.onnx"
    torch.onnx.export(
        model, tuple(example[name] for name in INPUTS), path, opset_version=17, dynamo=False, **ports
    )
    encoder = SentenceTransformer(ENCODER, device="cpu")
    embeddings = [encoder.encode(text).tolist() for text in TEXTS]
    found = {"texts": TEXTS, "embeddings": embeddings, "pairs": PAIRS, "scores": scores}
    (folder / "text.json").write_text(json.dumps(found))


# The tracer warns of each check of a shape in transformers.
with torch.no_grad(), warnings.catch_warnings(action="ignore"):
    main(Path(sys.argv[1]))
