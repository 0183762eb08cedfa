"""What the fork server imports once for all CPU ranks. Megatron is not patched yet."""

import gc
import importlib
import sys
import warnings

for hidden in ("transformer_engine", "apex", "amp_C", "fused_weight_gradient_mlp_cuda"):
    sys.modules.setdefault(hidden, None)
with warnings.catch_warnings(action="ignore"):
    for name in (
        "megatron.core.models.gpt.gpt_layer_specs",
        "megatron.core.optimizer",
        "transformers.models.llama.modeling_llama",
        "megarl.runtime",
        "megarl.engines.embedded",
    ):
        importlib.import_module(name)
gc.freeze()  # or each rank would copy all these pages in its first collection
