import json
import socket
import subprocess
import sys

import pytest

from tests.support.models import KIMI, reference, smol_folder
from tests.support.server import BATON, ROOT


def baton(*arguments, stdin="", command=BATON):
    return subprocess.run([*command, *map(str, arguments)], input=stdin, capture_output=True, text=True, cwd=ROOT)


def test_render_needs_neither_ray_nor_torch():
    command = [sys.executable, "-X", "importtime", "-m", "serve_app"]
    result = baton("render", smol_folder(), stdin='{"prompt": "Hi", "stop_token_ids": [9]}', command=command)
    output = json.loads(result.stdout)
    assert output["prompt"].endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert (output["family"], output["stop_token_ids"], output["starts_in_reasoning"]) == ("plain", [2, 9], False)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert imported & {"jinja2", "ray", "torch"} == {"jinja2"}


def test_render_kimi():
    result = baton("render", reference(KIMI), stdin='{"messages": [{"role": "user", "content": "Hi"}]}')
    assert json.loads(result.stdout) == {
        "family": "kimi_k2",
        "prompt": "<|im_user|>user<|im_middle|>Hi<|im_end|><|im_assistant|>assistant<|im_middle|><think>",
        "token_ids": [163587, 2482, 163601, 18699, 163586, 163588, 69702, 163601, 163606],
        "stop_token_ids": [163585, 163586],
        "starts_in_reasoning": True,
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["render", "MODEL"], "body is empty"),
        (["render", "./absent"], "does not exist"),
        (["serve", "--config", "absent.yaml"], "absent.yaml cannot be read"),
        (["serve", "--config", "pyproject.toml"], "pyproject.toml is not"),
        (["serve", "--config", "configs/cpu.yaml", "--name", "x"], "only --host and --port"),
        (["serve", "MODEL", "--port", "70000"], "not a port"),
    ],
)
def test_a_failure_is_one_clear_line(arguments, words):
    result = baton(*(smol_folder() if argument == "MODEL" else argument for argument in arguments))
    assert result.returncode != 0
    assert words in result.stderr
    assert "Traceback" not in result.stderr


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = baton("serve", smol_folder(), "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert "Cannot listen on 127.0.0.1" in result.stderr
