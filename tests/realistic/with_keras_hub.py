"""`test_keras_hub.py` runs this in a process that can import keras-hub."""

import pytest
from test_realistic_programs import compare_with_one_process


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["pretrained_resnet", "lora"])
def test_trained_resumed_evaluated_predicted_and_pulled(cluster, name, tmp_path, capsys):
    compare_with_one_process(cluster, name, tmp_path, capsys)
