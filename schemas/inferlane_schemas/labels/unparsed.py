"""Recognises structured files that we do not parse, whose lines would otherwise pass for names."""

import re

_SUFFIXES = {
    "YAML": (".yaml", ".yml"),
    "TOML": (".toml",),
    "XML": (".xml", ".html", ".htm"),
    "protobuf text": (".pbtxt", ".prototxt", ".textproto"),
    "JSON Lines": (".jsonl", ".ndjson"),
    "a configuration": (".ini", ".cfg", ".data"),
    "source code": (".py", ".js", ".ts", ".h"),
    "a spreadsheet": (".xlsx", ".xls", ".ods", ".numbers"),
    "a formatted document": (".docx", ".rtf", ".pdf"),
}
# The signs are narrow, because a vocabulary has names such as "<s>", "</s>", "{" and "-".
_SIGNS = {
    "YAML": r"^\w+: *(#.*)?\n+( +\S|- )|^\w+: *[\[{].*[\]},]$|\A(---\n)?- .*\n- ",
    "XML": r"\A\s*<\?xml|\A\s*<[\s\S]*?(>[^<\n]+</\w+>|/>)",
    "protobuf text": r"^\w+:? *\{\s*\w+ *:",
    "a configuration or source code": r"""^[A-Za-z_]\w* *= *[\[({"']""",
    "a Markdown table": r"^[ |:]*-{3,}[ :]*\|",
}
_REFUSAL = "the file is {}, which is not read; save the names one a line, or as CSV or JSON"


def refuse_by_suffix(suffix: str) -> None:
    for kind, suffixes in _SUFFIXES.items():
        if suffix in suffixes:
            raise ValueError(_REFUSAL.format(kind))


def refuse_by_content(text: str) -> None:
    for kind, sign in _SIGNS.items():
        if re.search(sign, text, re.MULTILINE):
            raise ValueError(_REFUSAL.format(kind))
