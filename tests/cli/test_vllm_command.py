"""A pasted `vllm serve` command line, and the sentences for a model that cannot be served."""

import shlex
import subprocess
import sys

import pytest

from deployments.contracts.errors import SettingsError
from serve_app.cli import read_options
from serve_app.cli.cluster import free_ports
from serve_app.cli.serve_config import serve_config
from serve_app.settings.application import read_settings
from tests.support.models import SMOL, smol_weights


def read(line):
    options = read_options(shlex.split(line))
    config = serve_config(options)
    return options, config["http_options"], read_settings(config["applications"][0]["args"])


def test_a_pasted_line_becomes_settings():
    options, http, settings = read("""
        vllm serve --trust-remote-code org/model -tp 8 --port=9000 --served-model-name a b --max_model_len 32K
        --enable-auto-tool-choice --tool-call-parser kimi_k2 --reasoning-parser kimi_k2 --no-enable-prefix-caching
        --limit-mm-per-prompt.image 4 -cc '{"mode": 3}' --cudagraph-capture-sizes 1 2 --seed -1 --api-key k1 k2
        --lora-modules x=/x '{"name": "y", "path": "/y"}' --allowed-origins '["https://example.org"]' --engine vllm
        --default-chat-template-kwargs '{"enable_thinking": false}' --enable-force-include-usage""")
    [model] = settings.models
    assert model.engine_args == {
        "trust_remote_code": True,
        "tensor_parallel_size": 8,
        "max_model_len": "32K",
        "enable_prefix_caching": False,
        "limit_mm_per_prompt": {"image": 4},
        "compilation_config": {"mode": 3},
        "cudagraph_capture_sizes": [1, 2],
        "seed": -1,
    }
    assert (model.source, model.name, model.aliases, model.adapters) == (
        "org/model",
        "a",
        ["b"],
        {"x": "/x", "y": "/y"},
    )
    assert (model.chat_template_kwargs, settings.cors_origins) == ({"enable_thinking": False}, ["https://example.org"])
    assert (http["port"], options.api_keys, settings.force_include_usage) == (9000, ["k1", "k2"], True)
    assert [note.split()[0] for note in options.translation.notes] == [
        "--enable-auto-tool-choice",
        "--tool-call-parser",
        "--reasoning-parser",
    ]


def test_vllms_config_file_is_read_and_the_command_line_wins(tmp_path):
    (file := tmp_path / "vllm.yaml").write_text("model: m\nport: 1\nenforce-eager: true\nserved-model-name: [a, b]")
    _, http, settings = read(f"vllm serve --config {file} --port 2 --engine vllm")
    assert (http["port"], settings.models[0].engine_args, settings.models[0].aliases) == (
        2,
        {"enforce_eager": True},
        ["b"],
    )


def test_without_a_gpu_the_gpus_flags_are_left_out_with_a_note():
    options, _, settings = read(
        "serve m --gpu-memory-utilization 0.9 --max-model-len 4096 --engine transformers --replic 2"
    )
    assert (settings.models[0].engine_args, settings.models[0].replicas) == ({"max_model_len": 4096}, 2)
    assert "gpu_memory_utilization" in options.translation.notes[0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--middleware a.b", "`hooks`"),
        ("--ssl-keyfile k", "load balancer"),
        ("--data-parallel-rank 1", "--replicas"),
        ("--tensor-paralel-size 2", "nearest is --tensor-parallel-size"),
        ("--dtype", "needs a value"),
        ("--lora-modules x", "NAME=PATH"),
    ],
)
def test_any_other_flag_names_its_counterpart(flags, words):
    with pytest.raises(SettingsError, match=words):
        read(f"vllm serve m {flags}")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("model.Q4_K_M.gguf", "GGUF"),
        ("org/model-GGUF:Q4_K_M", "GGUF"),
        (SMOL + "t", "check its spelling"),
        ("{weights}", "too large for the CPU engine: its weights need 0.5 GB as float32, and this machine has 0.4 GB."),
        ("{weights} --engine-arg max_num_seq=2", "nearest is `max_num_seqs`"),
    ],
)
def test_one_sentence_says_what_is_wrong_before_ray_starts(arguments, words):
    code = "from deployments.generate.engines import host_memory as m; m._memory_bytes = lambda: 4e8\n"
    code += "import sys; from serve_app.cli import main; sys.exit(main())"
    given = [
        *arguments.format(weights=smol_weights()).split(),
        "--engine=transformers",
        "--store=off",
        f"--port={free_ports(1)[0]}",
    ]
    ran = subprocess.run([sys.executable, "-c", code, "serve", *given], capture_output=True, text=True, timeout=120)
    assert (ran.returncode, words in ran.stderr.splitlines()[-1], "Starting Ray" in ran.stderr) == (1, True, False), (
        ran.stderr
    )
