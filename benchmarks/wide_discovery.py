"""Times discovery at DeepSeek-V3's real width, from its tensors' names and shapes alone."""

import argparse
import resource
import time

import transformers

from benchmarks.large_plans import tensors
from ray_smooth.discovery.discover import discover
from ray_smooth.plan.configs import make_hookable
from ray_smooth.plan.layout import lay_out
from ray_smooth.plan.site import Site


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    config = transformers.AutoConfig.for_model("deepseek_v3")
    make_hookable(config)
    shapes = {name: shape for name, _, shape in tensors(config, None)}
    start = time.perf_counter()
    found = discover(config, shapes)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    sites = [s for s in lay_out(found.architecture, config, shapes).sites if isinstance(s, Site)]
    appliers = " ".join(dict.fromkeys(site.applier for site in sites))
    print(f"{len(sites):,} sites in {seconds:.0f} s, with a peak of {peak:.1f} GB: {appliers}")


if __name__ == "__main__":
    main()
