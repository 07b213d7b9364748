"""Checks what we assume of transformers' Trainer, and that each of our patches of it takes effect."""

import inspect
from types import SimpleNamespace

import pytest
import torch
import transformers
import trl
from accelerate.state import AcceleratorState, GradientState
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, unset_hf_deepspeed_config

from deepspeed_alst.upstream import trainer as upstream
from deepspeed_alst.upstream.patching import UpstreamError, temporary_attribute
from tests.harness import batch, build, tiny

ROWS = [{key: value[0] for key, value in batch(length=5).items()}]


@pytest.fixture
def args(tmp_path):
    yield transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=1, save_strategy="no", report_to=[], include_num_input_tokens_seen="all"
    )
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_a_missing_method_is_named():
    upstream.check_trainer(transformers.Trainer)
    with pytest.raises(UpstreamError, match="_prepare_input"):
        upstream.check_trainer(object)


def test_training_reaches_every_hook(args):
    calls = {}

    class Hooked(upstream.TrainerHooks, transformers.Trainer):
        def recount_items(self, count, batches, device):
            calls["recount_items"] = count
            return count

        def while_counting_tokens(self):
            return temporary_attribute(self.accelerator, "gather", lambda tokens: 100 * tokens)

        def move_input(self, data, move):
            calls["move_input"] = data
            return move(data)

    trainer = Hooked(build(tiny(layers=1)), args, train_dataset=ROWS)
    trainer.train()
    assert calls.keys() == {"recount_items", "move_input"} and calls["recount_items"] > 0
    assert trainer.state.num_input_tokens_seen == 500


def test_the_accelerator_is_built_without_batch_dispatch(args):
    upstream.disable_batch_dispatch(args)
    assert transformers.Trainer(build(tiny(layers=1)), args).accelerator.dispatch_batches is False


def test_evaluation_gathers_through_the_rebound_function(args):
    args.prediction_loss_only = True
    trainer = transformers.Trainer(build(tiny(layers=1)), args)
    trainer.accelerator.gather_for_metrics = lambda losses, use_gather_object: torch.full_like(losses, 7)
    upstream.rebind_gather_function(trainer)
    assert trainer.evaluate(ROWS)["eval_loss"] == 7


def test_setting_the_batch_size_drops_only_its_own_mismatch(args):
    config = HfTrainerDeepSpeedConfig({"train_batch_size": 3, "gradient_clipping": 0.123})
    unset_hf_deepspeed_config()
    config.trainer_config_process(args)
    assert len(config.mismatches) == 2
    state = SimpleNamespace(deepspeed_plugin=SimpleNamespace(hf_ds_config=config))
    upstream.set_train_batch_size(SimpleNamespace(accelerator=SimpleNamespace(state=state)), 5)
    assert config.get_value("train_batch_size") == 5
    assert len(config.mismatches) == 1 and "gradient_clipping" in config.mismatches[0]


def test_the_loss_is_what_the_replaced_label_smoother_returns(args):
    args.label_smoothing_factor = 0.1
    trainer = transformers.Trainer(build(tiny(layers=1)), args)
    with upstream.label_smoother_replaced(trainer, lambda output, labels, **options: torch.tensor(7.0)):
        assert trainer.compute_loss(trainer.model, batch()) == 7


@pytest.mark.parametrize("trainer_class", [transformers.Trainer, trl.SFTTrainer, trl.DPOTrainer])
def test_we_know_which_losses_call_the_label_smoother(trainer_class):
    calls_it = "self.label_smoother(" in inspect.getsource(trainer_class.compute_loss)
    assert upstream.calls_label_smoother(trainer_class.compute_loss) == calls_it
