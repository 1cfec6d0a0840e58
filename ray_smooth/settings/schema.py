"""A job's settings, validated. Their defaults are in conf/."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveFloat,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from ray_smooth.errors import SmoothError
from ray_smooth.settings.rules import Names, PathName, SmoothQuantConfig
from ray_smooth.settings.urls import is_hub, is_url, refuse_credentials
from ray_smooth.settings.validation import Section, explain, read_yaml

CONF = Path(__file__).parents[1] / "conf"
GROUPS = ("engine", "quant", "search")
TAP_GROUPS = ("norms", "attention", "down", "experts")  # the switches of `calibrate`
SEARCH_ROWS = 2048  # sampled from each tap, unless GPTQ needs more
BROKEN_KL = 1.0  # the default of evaluate.max_kl
HIDDEN = "<hidden>"
Fraction = Annotated[float, Field(ge=0, le=1)]
Rows = Annotated[int, Field(le=2**18)]  # a collector makes room for them at the start
Count = Annotated[int, Field(gt=0, lt=2**31)]
Actors = Annotated[int, Field(gt=0, le=4096)]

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
    samples: Count
    length: Annotated[Count, Field(ge=2)]
    on_error: Literal["stop", "skip"]
    quotes: Literal["auto", "csv", "text"]
    generate: bool | Literal["auto"]
    pictures: bool


class Engine(Section):
    name: Literal["auto", "vllm", "transformers"]
    tensor_parallel_size: Actors
    replicas: Actors | None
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

    @field_serializer("vllm_args", when_used="json")
    def _without_secrets(self, args: dict[str, Any] | None) -> Any:
        return hidden(args)


def hidden(value: Any, key: str = "") -> Any:
    """vLLM's arguments as a file may hold them. Any text could be a credential or a path."""
    if isinstance(value, dict):
        return {name: hidden(inner, str(name)) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [hidden(inner, key) for inner in value]
    is_plain = value is None or isinstance(value, int | float) or key.endswith("backend")
    return value if is_plain else HIDDEN


class Calibrate(Section):
    norms: bool
    attention: bool
    down: bool
    experts: bool
    ema_momentum: Annotated[float, Field(ge=0, lt=1)]
    percentile: Annotated[float, Field(gt=0, lt=100)] | None
    percentile_stride: Count
    rows: Annotated[Rows, Field(gt=0)] | None  # None: by the rounding and the model's width
    expert_rows: Annotated[Rows, Field(ge=0)]
    gradients: bool | None  # None: where the rounding gains by them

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
    type: Literal["int8", "fp8", "nvfp4", "mxfp4", "mxfp8"]
    granularity: Literal["tensor", "token", "group"]  # per tensor is static, the others dynamic


class WeightQuant(Section):
    type: Literal["int8", "fp8", "int4", "int4_asym", "nvfp4", "mxfp4", "mxfp8"]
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
            if side and side.type not in ("int8", "fp8") and side.granularity != "group":
                raise ValueError(f"{side.type} needs the granularity group")
        return self


class Quant(Preset):
    kv_cache: Literal["fp8"] | None
    group_size: Count
    ignore: Names
    per_module: dict[str, PresetName | None] | None
    rounding: Literal["auto", "nearest", "gptq", "gptq_4bit"]
    target_kl: PositiveFloat | None
    max_size: ByteSize | None

    @property
    def chooses_bits(self) -> str | None:
        """The setting for which the job chooses each part's precision, if one is set."""
        return "quant.target_kl" if self.target_kl else "quant.max_size" if self.max_size else None

    def with_preset(self, name: str, **more: Any) -> Self:
        return self.model_copy(update=dict(read_preset(name)) | more)

    @field_validator("max_size")
    @classmethod
    def _above_zero(cls, size: ByteSize | None) -> ByteSize | None:
        if size is not None and size <= 0:
            raise ValueError("give a size above 0, as in 80GB")
        return size


class Search(Section):
    mode: Literal["solve", "grid", "act_first", "fixed"]
    min: Fraction
    max: Fraction
    steps: Annotated[int, Field(gt=0, le=1000)]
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
    samples: Annotated[int, Field(ge=0, lt=2**31)]
    length: Annotated[Count, Field(ge=2)]
    path: PathName | None
    max_kl: PositiveFloat | None
    require_gain: bool | Literal["auto"]
    quote: bool
    served: bool
    answer_length: Count
    sensitivity: bool
    compare: Names


class Cluster(Section):
    address: str | None
    device: Literal["auto", "cpu", "cuda"]
    searchers: Actors | None
    converters: Actors | None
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
    stats_from_other_weights: bool
    scales: PathName | None
    rotate: bool
    export: bool | Literal["auto"]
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
        """A setting that cannot do without the evaluation, if one is set. No default is such."""
        asked = {
            "evaluate.max_kl": self.evaluate.max_kl not in (None, BROKEN_KL),
            "evaluate.require_gain": self.evaluate.require_gain is True,
            "evaluate.served": self.evaluate.served,
            "evaluate.sensitivity": self.evaluate.sensitivity,
            "evaluate.compare": self.evaluate.compare,
            "quant.target_kl": self.quant.target_kl,
            "quant.max_size": self.quant.max_size,
        }
        return next((key for key, is_set in asked.items() if is_set), None)

    @property
    def needs_export(self) -> str | None:
        """The same for the export."""
        asked = {
            "evaluate.served": self.evaluate.served,
            "quant.max_size": self.quant.max_size,
            "upload_to=hf://": is_hub(self.upload_to),
        }
        return next((key for key, is_set in asked.items() if is_set), None)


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
    if (key := settings.needs_export) and not (settings.export or settings.self_test):
        raise SmoothError(f"{key} is about the export, so it cannot go with export=false.")
    if settings.upload_to and not (is_url(settings.upload_to) or is_hub(settings.upload_to)):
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
