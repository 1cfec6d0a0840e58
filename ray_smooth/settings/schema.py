"""A job's settings, validated. Their defaults are in conf/."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from ray_smooth.errors import SmoothError
from ray_smooth.settings.rules import Names, PathName, SmoothQuantConfig
from ray_smooth.settings.urls import is_url, refuse_credentials
from ray_smooth.settings.validation import Section, explain, read_yaml

CONF = Path(__file__).parents[1] / "conf"
GROUPS = ("engine", "quant", "search")
TAP_GROUPS = ("norms", "attention", "down", "experts")  # the switches of `calibrate`
SEARCH_ROWS = 2048  # sampled from each tap, unless GPTQ needs more
Fraction = Annotated[float, Field(ge=0, le=1)]

# vLLM arguments that would change or hide what the hooks see, or that ray-smooth sets itself.
_RESERVED_VLLM_ARGS = {
    "model": "use model",
    "dtype": "use engine.dtype",
    "tensor_parallel_size": "use engine.tensor_parallel_size",
    "data_parallel_size": "use engine.replicas",
    "max_model_len": "use data.length",
    "pipeline_parallel_size": "every rank must hold every layer",
    "distributed_executor_backend": "each rank runs in its own Ray actor",
    "enforce_eager": "graphs skip the hooks",
    "compilation_config": "compiled code skips the hooks",
    "enable_prefix_caching": "cached tokens would be missing from the statistics",
    "long_prefill_token_threshold": "sequences must run whole",
    "speculative_config": "draft tokens would enter the statistics",
    "enable_expert_parallel": "expert parallelism is not supported",
    "enable_eplb": "expert parallelism is not supported",
    "trust_remote_code": "use trust_remote_code",
    "quantization": "calibration must see the unquantized model",
    "kv_cache_dtype": "calibration must see the unquantized model; use quant.kv_cache",
    "hf_overrides": "calibration must see the model that is converted",
    "load_format": "calibration must see the weights that are converted",
}


class Data(Section):
    path: PathName | None
    column: PathName | None
    subset: PathName | None
    split: str
    samples: PositiveInt
    length: Annotated[int, Field(ge=2)]
    on_error: Literal["stop", "skip"]


class Engine(Section):
    name: Literal["auto", "vllm", "transformers"]
    tensor_parallel_size: PositiveInt
    replicas: PositiveInt | None
    dtype: Literal["auto", "float32", "bfloat16", "float16"]
    stream: bool | None
    vllm_args: dict[str, Any] | None

    @field_validator("vllm_args")
    @classmethod
    def _not_reserved(cls, args: dict[str, Any] | None) -> dict[str, Any] | None:
        for name in args or {}:
            if name in _RESERVED_VLLM_ARGS:
                raise ValueError(f"remove {name}: {_RESERVED_VLLM_ARGS[name]}")
        return args


class Calibrate(Section):
    norms: bool
    attention: bool
    down: bool
    experts: bool
    ema_momentum: Annotated[float, Field(ge=0, lt=1)]
    percentile: Annotated[float, Field(gt=0, lt=100)] | None
    percentile_stride: PositiveInt
    rows: PositiveInt | None  # None: by the rounding and the model's width
    expert_rows: NonNegativeInt

    @property
    def sampled_rows(self) -> int:
        return self.rows or SEARCH_ROWS

    @property
    def groups(self) -> list[str]:
        """The groups of taps that are switched on."""
        return [name for name in TAP_GROUPS if getattr(self, name)]

    @property
    def fraction(self) -> float:
        """The percentile as a share of the tokens."""
        value = self.percentile or 1.0
        return value if value <= 1 else value / 100


class ActivationQuant(Section):
    type: Literal["int8", "fp8", "nvfp4"]
    granularity: Literal["tensor", "token", "group"]  # per tensor is static, the others dynamic


class WeightQuant(Section):
    type: Literal["int8", "fp8", "int4", "nvfp4"]
    granularity: Literal["tensor", "channel", "group", "block"]


def _known_preset(name: str) -> str:
    if name not in options("quant"):
        raise ValueError(f"choose from {', '.join(options('quant'))}")
    return name


PresetName = Annotated[str, AfterValidator(_known_preset)]


class Preset(Section):
    """What a file in conf/quant sets."""

    activations: ActivationQuant | None
    weights: WeightQuant
    experts: PresetName | None = None

    def of(self, routed: bool) -> "Preset":
        """The preset of a routed expert, or of any other module."""
        return read_preset(self.experts).of(routed) if routed and self.experts else self

    @model_validator(mode="after")
    def _grouped(self) -> Self:
        for side in (self.activations, self.weights):
            if side and side.type in ("int4", "nvfp4") and side.granularity != "group":
                raise ValueError(f"{side.type} needs the granularity group")
        return self


class Quant(Preset):
    kv_cache: Literal["fp8"] | None
    group_size: PositiveInt
    ignore: Names
    per_module: dict[str, PresetName | None] | None
    rounding: Literal["auto", "nearest", "gptq"]
    target_kl: PositiveFloat | None


class Search(Section):
    mode: Literal["solve", "grid", "act_first", "fixed"]
    min: Fraction
    max: Fraction
    steps: PositiveInt
    use_ema: bool
    clamp_min: PositiveFloat
    clamp_max: PositiveFloat
    power_of_two: bool

    @model_validator(mode="after")
    def _ranges(self) -> Self:
        if self.min > self.max or self.clamp_min > self.clamp_max:
            raise ValueError("min must not exceed max, nor clamp_min clamp_max")
        if self.mode == "act_first" and self.min == 0:
            raise ValueError("act_first divides by its multiplier, so min must be above 0")
        return self


class Evaluate(Section):
    samples: NonNegativeInt
    length: Annotated[int, Field(ge=2)]
    path: PathName | None
    max_kl: PositiveFloat | None
    require_gain: bool
    served: bool
    sensitivity: bool


class Cluster(Section):
    address: str | None
    device: Literal["auto", "cpu", "cuda"]
    searchers: PositiveInt | None
    converters: PositiveInt | None
    wait_seconds: PositiveFloat
    timeout_seconds: PositiveFloat
    retries: NonNegativeInt
    dashboard: bool


class Settings(Section):
    model: PathName | None
    output_dir: PathName | None
    upload_to: PathName | None
    stage: Literal["plan", "calibrate", "search", "round", "convert", "all"]
    stats: PathName | None
    scales: PathName | None
    rotate: bool
    export: bool
    write_model: bool
    self_test: bool
    trust_remote_code: bool
    overwrite: bool
    seed: Annotated[int, Field(ge=0, lt=2**31)]
    data: Data
    engine: Engine
    calibrate: Calibrate
    quant: Quant
    search: Search
    smooth: SmoothQuantConfig
    evaluate: Evaluate
    cluster: Cluster

    @property
    def needs_evaluation(self) -> str | None:
        """A setting that cannot do without the evaluation, if one is set."""
        keys = "max_kl", "require_gain", "served", "sensitivity"
        values = {f"evaluate.{key}": getattr(self.evaluate, key) for key in keys}
        values["quant.target_kl"] = self.quant.target_kl
        return next((key for key, value in values.items() if value), None)


def validate(tree: dict[str, Any]) -> Settings:
    """Settings from a complete tree of values, such as Hydra composes."""
    refuse_credentials(tree)
    if isinstance(tree.get("smooth"), dict):
        given = {key: value for key, value in tree["smooth"].items() if value is not None}
        file = given.pop("file", None)
        saved = SmoothQuantConfig.from_yaml(str(file)).model_dump() if file else {}
        tree = tree | {"smooth": SmoothQuantConfig(**saved | given)}
    try:
        settings = Settings.model_validate(tree)
    except ValidationError as error:
        raise explain(error, Settings) from None
    if (key := settings.needs_evaluation) and not settings.evaluate.samples:
        raise SmoothError(f"{key} needs an evaluation, so evaluate.samples must be above 0.")
    if settings.evaluate.served and not (settings.export or settings.self_test):
        raise SmoothError("evaluate.served=true serves the export, so it needs export=true.")
    if settings.upload_to and not is_url(settings.upload_to):
        raise SmoothError(f"upload_to={settings.upload_to} is no URL, such as s3://bucket/run.")
    return settings


def compose(overrides: Mapping[str, Any], rules: SmoothQuantConfig | None = None) -> Settings:
    """Settings from the defaults and dotted keys, as on the command line but without Hydra."""
    tree = read_yaml(CONF / "config.yaml")
    del tree["hydra"]
    if rules is not None:
        if not isinstance(rules, SmoothQuantConfig):
            raise SmoothError(f"config must be a SmoothQuantConfig, not a {type(rules).__name__}.")
        tree["smooth"] |= rules.model_dump(exclude_unset=True)
    chosen = {
        k: v for entry in tree.pop("defaults") if isinstance(entry, dict) for k, v in entry.items()
    }
    for group in GROUPS:
        option = overrides.get(group, chosen[group])
        if option not in options(group):
            raise unknown_option(group, option)
        tree[group] |= read_yaml(CONF / group / f"{option}.yaml")
    for key, value in overrides.items():
        if key not in GROUPS:
            *parents, leaf = key.split(".")
            node = tree
            for parent in parents:
                if not isinstance(node.get(parent), dict):
                    node[parent] = {}
                node = node[parent]
            node[leaf] = value
    return validate(tree)


def options(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def read_preset(name: str) -> Preset:
    return Preset.model_validate(read_yaml(CONF / "quant" / f"{name}.yaml"))


def unknown_option(group: str, option: object) -> SmoothError:
    return SmoothError(f"{group}={option} is not valid. Choose from: {', '.join(options(group))}.")
