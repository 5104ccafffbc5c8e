"""LoRA adapters on a frozen DistilBERT. Only the adapters and the last layer train and travel.

    pip install transformers peft
    bayesfed run examples/lora/config.toml --out runs/lora

The text needs no download: the task is to tell which package of Python's standard library a
docstring comes from.
"""

import ast
import sysconfig
from pathlib import Path

from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

PRETRAINED = "distilbert/distilbert-base-uncased"
PACKAGES = ("asyncio", "email", "logging", "unittest")


def model(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    network = AutoModelForSequenceClassification.from_pretrained(PRETRAINED, num_labels=outputs)
    adapters = LoraConfig(r=4, target_modules=["q_lin", "v_lin"], layers_to_transform=[4, 5])
    inject_adapter_in_model(adapters, network)  # freezes everything else
    network.pre_classifier = nn.Identity()  # It is not pretrained, and would be 590,000 weights.
    network.classifier.requires_grad_(True)
    return network


def data() -> list[dict[str, object]]:
    """One dict a row: the model's keyword arguments, and the label."""
    tokenizer, rows = AutoTokenizer.from_pretrained(PRETRAINED), []
    for package in PACKAGES:
        for text in _docstrings(package)[:120]:
            tokens = tokenizer(text, max_length=16, padding="max_length", truncation=True)
            inputs = {name: tokens[name] for name in ("input_ids", "attention_mask")}
            rows.append({**inputs, "label": package})
    return rows


def _docstrings(package: str) -> list[str]:
    files = sorted((Path(sysconfig.get_path("stdlib")) / package).glob("*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    defined = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return list(dict.fromkeys(filter(None, map(ast.get_docstring, defined))))
