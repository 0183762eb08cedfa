"""The portable engine's use of vLLM, against the source of several releases.

pip downloads their wheels, of about 250 MB each. They are read, and neither installed nor run.
"""

import ast
import subprocess
import sys
from functools import cache
from inspect import Parameter, Signature
from zipfile import ZipFile

import pytest

from megarl.engines.choice import FAST_VLLM, OLDEST_VLLM
from megarl.engines.vllm_arguments import engine_arguments
from tests.engines.test_vllm_start import config_of, spec_of
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

FILES = ("vllm_base", "vllm_images", "vllm_portable", "vllm_process", "vllm_windows")
NODES = [
    node
    for name in FILES
    for node in ast.walk(ast.parse((ROOT / f"megarl/engines/{name}.py").read_text()))
]
ENGINE = "v1.engine.llm_engine:LLMEngine"
# The class behind each expression on which megarl calls methods.
OWNERS = {
    "LLMEngine": ENGINE,
    "self._llm": ENGINE,
    "self._llm.renderer": "renderers.base:BaseRenderer",
}
ATTRIBUTES = {
    ENGINE: "renderer output_processor",
    "outputs:RequestOutput": "request_id outputs finished",
    "outputs:CompletionOutput": "token_ids logprobs finish_reason routed_experts",
    "logprobs:Logprob": "logprob",
    "sampling_params:RequestOutputKind": "DELTA",
    "inputs.llm:_PromptOptions": "cache_salt",
    "inputs.llm:TokensPrompt": "prompt_token_ids",
    "config.compilation:PassConfig": "fuse_allreduce_rms",
    "v1.attention.backends.registry:AttentionBackendEnum": "FLASH_ATTN",
    # The rest is not public: routes before a request ends, and sliding windows.
    "v1.engine.output_processor:OutputProcessor": "request_states",
    "v1.engine.output_processor:RequestState": "routed_experts_chunks",
    "model_executor.layers.attention.attention:Attention": "sliding_window",
    "v1.attention.backends.flash_attn:FlashAttentionMetadataBuilder": "aot_schedule",
}
WORDS = {
    "config.model": ['"processed_logprobs"'],
    "config.kernel": ['"triton"'],
    "config.parallel": ['"external_launcher"', '"linear"'],
    "v1.engine": ['"stop", "length"'],
    "v1.worker.gpu_worker": ['"weights"', '"kv_cache"'],
    "model_executor.layers.attention.attention": ["per_layer_sliding_window: "],
    "model_executor.layers.fused_moe.unquantized_fused_moe_method": ['"w13_weight"', '"w2_weight"'],
}


class Release:
    """The Python files in one of vLLM's wheels."""

    def __init__(self, wheel):
        self.wheel = wheel
        self.tree = cache(lambda module: ast.parse(self.text(module)))

    def text(self, module):
        path = f"vllm/{module}".replace(".", "/").rstrip("/")
        is_file = f"{path}.py" in self.wheel.NameToInfo
        return self.wheel.read(f"{path}.py" if is_file else f"{path}/__init__.py").decode()

    def members(self, reference):
        """The methods, fields and attributes of `module:Class`, by name."""
        module, name = reference.split(":")
        (owner,) = [node for node in self.tree(module).body if getattr(node, "name", "") == name]
        found = {
            node.attr: node
            for node in ast.walk(owner)
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        }
        for node in owner.body:
            if isinstance(node, ast.FunctionDef):
                found[node.name] = node
            elif isinstance(node, ast.AnnAssign):
                found[node.target.id] = node
            elif isinstance(node, ast.Assign):
                found[ast.unparse(node.targets[0])] = node
        return found

    def fields(self, reference):
        members = self.members(reference).items()
        return [name for name, node in members if isinstance(node, ast.AnnAssign)]


@pytest.fixture(scope="module", params=[f"=={OLDEST_VLLM}", f"=={FAST_VLLM}", ""])
def vllm(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-cache-dir"]
    subprocess.run(
        [*download, "--only-binary=:all:", "-d", folder, f"vllm{request.param}"], check=True
    )
    (path,) = folder.iterdir()
    with ZipFile(path) as wheel:
        yield Release(wheel)
    path.unlink()


def signature(method):
    """Of a method's definition, without `self`."""
    names = [argument.arg for argument in method.args.args[1:]]
    defaults = [Parameter.empty] * (len(names) - len(method.args.defaults)) + method.args.defaults
    parameters = [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)
        for name, default in zip(names, defaults, strict=True)
    ]
    parameters += [
        Parameter(argument.arg, Parameter.KEYWORD_ONLY, default=default or Parameter.empty)
        for argument, default in zip(method.args.kwonlyargs, method.args.kw_defaults, strict=True)
    ]
    return Signature(parameters)


def test_every_call_fits_its_method(vllm):
    called = set()
    for call in (node for node in NODES if isinstance(node, ast.Call)):
        owner, _, name = ast.unparse(call.func).rpartition(".")
        keywords = {keyword.arg: None for keyword in call.keywords}
        if owner in OWNERS:
            signature(vllm.members(OWNERS[owner])[name]).bind(*call.args, **keywords)
            called.add(name)
        elif name == "SamplingParams":
            assert set(keywords) <= set(vllm.fields("sampling_params:SamplingParams"))
            called.add(name)
    assert called >= {"from_engine_args", "add_request", "render_cmpl", "sleep", "SamplingParams"}

    add_request = signature(vllm.members(ENGINE)["add_request"])
    assert list(add_request.parameters)[:3] == ["request_id", "prompt", "params"]
    assert ast.unparse(vllm.members(ENGINE)["add_request"].returns) == "str"


def test_every_argument_and_variable_is_known(vllm):
    known = vllm.fields("engine.arg_utils:EngineArgs")
    own = dict.fromkeys(["logprobs_mode", "stream_interval", "enable_return_routed_experts"])
    experts = spec_of("mixtral", sliding_window=4, num_local_experts=4, num_experts_per_tok=2)
    arguments = engine_arguments(config_of("rollout.tp=2"), experts, own, known)
    assert set(arguments) <= set(known)

    texts = {node.value for node in NODES if isinstance(node, ast.Constant)}
    variables = {text for text in texts if str(text).startswith("VLLM_")}
    assert variables
    assert [name for name in variables if f'"{name}"' not in vllm.text("envs")] == []


def test_everything_that_is_imported_or_read_exists(vllm):
    for node in NODES:
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm":
            text = vllm.text(node.module.partition(".")[2])
            assert [alias.name for alias in node.names if alias.name not in text] == []
    for reference, names in ATTRIBUTES.items():
        assert set(names.split()) <= vllm.members(reference).keys(), reference
    for module, words in WORDS.items():
        assert [word for word in words if word not in vllm.text(module)] == [], module
