from models.random_models import publish, random_model, stock_logits
from models.stepping import assert_same_logits, random_sequences
from terrazzo.models.loading import load_model

from terrazzo.checkpoints.reader import Checkpoint


def test_logits_are_those_of_transformers(tmp_path):
    stock, sequences = publish(random_model("llama"), tmp_path), random_sequences(70, 45, 23, 18)
    assert_same_logits(load_model(Checkpoint(tmp_path)), sequences, stock_logits(stock, sequences))
