"""Pretrained models from Hugging Face. They need keras-hub, and a Keras on which it imports."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.long, pytest.mark.timeout(1500)]
# keras-hub 0.32 does not import on Keras 3.16.
PACKAGES = ["keras==3.13.*", "keras-hub==0.32.*", "tensorflow-text"]
THEIR_NEEDS = [
    "huggingface-hub",
    "kagglehub",
    "regex",
    "safetensors",
    "sentencepiece",
    "tokenizers",
]


def test_pretrained_tasks_equal_one_process(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path]
    subprocess.run([*install, "--no-deps", *PACKAGES], check=True)
    subprocess.run([*install, *THEIR_NEEDS], check=True)
    tests = [sys.executable, "-m", "pytest", Path(__file__).with_name("with_keras_hub.py")]
    status = subprocess.call(tests, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert status == 0
