"""Saves what transformers itself finds in a photo with DETR. Runs in the environment that exports DETR."""

import json
import sys
from pathlib import Path

import torch
from export import REPOSITORY, load
from PIL import Image
from transformers import DetrImageProcessor

photo = Image.open(sys.argv[1]).convert("RGB")
processor = DetrImageProcessor.from_pretrained(REPOSITORY)
with torch.no_grad():
    outputs = load()(**processor(photo, return_tensors="pt"))
[found] = processor.post_process_object_detection(outputs, 0.5, [(photo.height, photo.width)])
Path(sys.argv[2]).write_text(json.dumps({name: tensor.tolist() for name, tensor in found.items()}))
