"""Compares an accelerate loop on two replicas of two ranks with the same loop on two plain ranks."""

import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin

import deepspeed_alst
from tests.harness import LR, build, ds_config, fails_everywhere, tiny, weights
from tests.integrations.test_trainer import ROWS, Run, assert_same_update, collate, update_since
from tests.launching import on_cpu_ranks


@on_cpu_ranks
def _loop(ours, stage, too_late=False):
    model = build(tiny(layers=1))
    config = ds_config(2, stage, accumulate=2, top={"train_micro_batch_size_per_gpu": "auto"})
    config["sequence_parallel"] = {"size": 2}
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False))
    if ours and not too_late:
        deepspeed_alst.prepare_accelerator(accelerator)
    start = weights(model)
    optimizer = torch.optim.SGD(model.parameters(), LR)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    loader = torch.utils.data.DataLoader(ROWS, 2, shuffle=True, collate_fn=collate)
    engine, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    if too_late:
        deepspeed_alst.prepare_accelerator(accelerator)

    log = [accelerator.num_processes, len(loader)]
    for padding in (False, True):
        with accelerator.split_between_processes(list(range(5)), apply_padding=padding) as items:
            log += accelerator.gather_for_metrics(items)
    for batch in loader:
        with accelerator.accumulate(engine):
            loss = engine(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        log += [*accelerator.gather(loss).tolist(), accelerator.reduce(loss.detach()).item(), *schedule.get_last_lr()]
        log += accelerator.gather_for_metrics(batch["input_ids"][:, 0]).tolist()
    return Run(log, update_since(start, model))


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.extended)])
def test_loop(ranks, stage):
    plain = ranks(2).run(_loop, False, stage)[0]
    ours = ranks(4).run(_loop, True, stage)[1]
    assert ours.logs == pytest.approx(plain.logs, rel=1e-4)
    assert_same_update(ours, plain)


def test_a_late_call_is_refused(ranks):
    fails_everywhere(ranks(2), "before its prepare", _loop, True, 2, too_late=True)
