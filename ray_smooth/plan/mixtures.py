"""The block for a mixture of experts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ray_smooth.plan.blocks import GATED, Block, NoNorm, Part, fold_into, norm_fold, relu_bridge
from ray_smooth.plan.experts import ExpertStorage
from ray_smooth.plan.parts import Branch, Input, Linear, NoFold, Norm
from ray_smooth.plan.site import Address
from ray_smooth.plan.tensors import LayerTensors

_MLPs = Mapping[str, Sequence[Linear]]  # by module: any gate, then up and down


@dataclass(frozen=True, kw_only=True)
class MoE:
    """`count` gated experts of `size` channels under `module`.experts, `active` for each token.

    Names are the checkpoint's. `renames` maps their beginnings to transformers' where they differ.
    """

    module: str
    norm: Norm | NoNorm
    router: str
    count: int
    active: int
    size: int
    names: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
    stacked: Sequence[str] | None = None  # 3-D tensors in `module`: gate and up, then down
    shared: str | None = None  # an MLP that every token takes
    shared_gate: str | None = None
    renames: Mapping[str, str] = field(default_factory=dict)
    readers: Sequence[Linear] = ()  # any other linear layers that read the norm
    activation: str | None = None  # of experts that have no gate, and so only two `names`
    interleaved: bool = False  # the rows of gate and up take turns
    no_down: str | None = None  # why no scale passes from up to down
    weighs_input: bool = False  # the router's score multiplies the experts' input
    router_reads_norm: bool = True
    latent: str | None = None  # the linear layer that narrows the routed experts' input
    from_latent: str | None = None  # the one that widens their output again; not public

    def expand(self, tensors: LayerTensors, blocks: Sequence[Block]) -> Iterator[Part]:
        storage = ExpertStorage(
            block=self.module,
            router=self.router,
            count=self.count,
            active=self.active,
            size=self.size,
            names=self.names,
            interleaved=self.interleaved,
            weighs_input=self.weighs_input,
        ).found_in(tensors, self.stacked)
        yield storage
        routed = {f"{storage.module}.{n}": storage.linears(n) for n in range(self.count)}
        shared = {}
        if self.shared:
            names = ("up", "down") if self.activation else ("gate", "up", "down")
            shared[self.shared] = [Linear(f"{self.shared}.{name}_proj") for name in names]
        yield from self._inputs(storage.module, routed, shared)
        yield from self._hidden(routed, shared)

    def _inputs(self, experts: str, routed: _MLPs, shared: _MLPs) -> Iterator[Part]:
        module = self.module or experts  # which may lie in the layer itself
        readers = (self.router if self.router_reads_norm else None, self.shared_gate, self.latent)
        unquantized = [Linear(name, quantized=False) for name in readers if name]
        firsts, shared_firsts = ([mlp[:-1] for mlp in some.values()] for some in (routed, shared))
        matrices = [unquantized, *([] if self.latent else firsts), *shared_firsts, self.readers]
        normed = Input(matrices, "norms", at=module)
        yield normed
        outputs = [module, *filter(None, [self.shared, self.shared_gate])]
        yield norm_fold("ln_to_mlp", module, self.norm, normed, outputs)
        if self.latent:
            narrowed = Input(firsts, "norms", at=experts, vllm=Address(self.latent, "output"))
            yield narrowed
            yield fold_into("latent_to_experts", module, Linear(self.latent), narrowed)
        if isinstance(self.norm, Norm):
            downs = [Linear(self.from_latent)] if self.from_latent else _downs(routed)
            yield Branch(self.norm, normed.linears, downs + _downs(shared))

    def _hidden(self, routed: _MLPs, shared: _MLPs) -> Iterator[Part]:
        for module, (*_, up, down) in (*shared.items(), *routed.items()):
            hidden = Input([[down]], "down" if module in shared else "experts")
            yield hidden
            if self.no_down:
                continue
            if self.activation:
                yield relu_bridge(module, up, hidden, self.activation)
            else:
                yield fold_into("down", module, up, hidden)
        own, other = ("relu_bridge", "down") if self.activation else ("down", "relu_bridge")
        if self.no_down:
            yield NoFold(own, self.module, self.no_down)
        yield NoFold(other, self.module, "the experts have no gate" if self.activation else GATED)


def _downs(mlps: _MLPs) -> list[Linear]:
    return [linears[-1] for linears in mlps.values()]
