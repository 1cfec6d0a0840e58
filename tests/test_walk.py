"""The walk: what it reads, the states that it passes on, and its gradients."""

import pytest
import torch

from ray_smooth.checkpoint.weights import Weights
from ray_smooth.streaming import states
from ray_smooth.streaming.model import AS_STORED, StreamedModel
from ray_smooth.streaming.states import States
from ray_smooth.streaming.walk import Forward, gradients_in, tracked, walk
from tests import stages, tiny
from tests.device import DEVICE


class Backward:
    def __init__(self, inputs, gradients):
        self.inputs, self.gradients, self.seen = inputs, gradients, {}

    def visit(self, loaded):
        self.seen[loaded.layer.index] = self.gradients
        self.gradients = loaded.backward(self.inputs[loaded.layer], self.gradients)


def streamed(folder):
    return StreamedModel(stages.plan(folder).layered, torch.float32, DEVICE)


def batches():
    ids = torch.randint(3, 200, (3, 1, 20), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": one.to(DEVICE)} for one in ids]


def test_each_layer_is_read_once_for_all_visitors(checkpoint, monkeypatch):
    model, read, real = streamed(checkpoint("hy_v3")), [], Weights.read
    monkeypatch.setattr(Weights, "read", lambda self, name: read.append(name) or real(self, name))
    visitors = [Forward(batches(), lambda _: AS_STORED) for _ in range(2)]

    walk(model, visitors)

    assert sorted(read) == sorted(
        name for name in tiny.tensors(checkpoint("hy_v3")) if "layers" in name
    )
    whole = tiny.load(checkpoint("hy_v3")).to(DEVICE)
    for batch, state in (one for visitor in visitors for one in visitor.states):
        torch.testing.assert_close(model.finish(batch, state).logits, whole(**batch).logits)


@pytest.mark.parametrize("held", [0, 20_000, states.HELD_BYTES])
@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_the_gradients_are_those_of_autograd_wherever_the_states_wait(
    name, held, checkpoint, monkeypatch
):
    monkeypatch.setattr(states, "HELD_BYTES", held)
    model, forward = streamed(checkpoint(name)), Forward(batches(), lambda _: AS_STORED, True)

    def last_gradients():
        for batch, state in forward.states:
            state = tracked(state)
            model.finish(batch, state).logits.square().sum().backward()
            yield gradients_in(state)

    walk(model, [forward])
    backward = Backward(forward.inputs, States(batches(), last_gradients()))
    walk(model, [backward], reverse=True)

    every = [*forward.inputs.values(), forward.states, *backward.seen.values()]
    assert sum(one._bytes for one in every) <= held
    assert any(one._file for one in every) == (held < 10**6)
    whole, outputs = tiny.load(checkpoint(name)).to(DEVICE).requires_grad_(), []
    whole.get_decoder().layers[0].register_forward_hook(lambda _, args, y: outputs.append(y))
    for batch, found in backward.seen[0]:
        (expected,) = torch.autograd.grad(whole(**batch).logits.square().sum(), outputs.pop())
        torch.testing.assert_close(
            found["layers"], expected, rtol=1e-3, atol=1e-4 * expected.abs().max()
        )
