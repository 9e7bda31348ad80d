import json
import socket
import subprocess
import sys

import pytest

from tests.support.cases import OUTPUTS, check_parse
from tests.support.formats import FORMATS, UNREADABLE, format_folder
from tests.support.models import KIMI, reference, smol_folder, variant
from tests.support.server import BATON, ROOT
from tests.support.vision import image_part, picture, seeing_folder, user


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


def test_render_counts_a_picture():
    output = json.loads(
        baton("render", seeing_folder(), stdin=json.dumps({"messages": [user(image_part(picture()))]})).stdout
    )
    [image] = output["images"]
    assert (output["prompt"].count("<|image_pad|>"), image["length"]) == (1, 80)
    assert len(set(output["token_ids"][image["offset"] :][:80])) == 1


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
        (["serve", "--config", "configs/cpu.yaml", "--name", "x"], "only --host, --port and keys"),
        (["serve", "MODEL", "--port", "70000"], "not a port"),
    ],
)
def test_a_failure_is_one_clear_line(arguments, words):
    result = baton(*(smol_folder() if argument == "MODEL" else argument for argument in arguments))
    assert result.returncode != 0
    assert words in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("options", [[], ["--chunk", 1]])
def test_parse(options):
    result = baton("parse", *options, stdin="\ufeff" + "".join(json.dumps(case) + "\r\n\r\n" for case in OUTPUTS))
    assert result.returncode == 0
    for case, line in zip(OUTPUTS, map(json.loads, result.stdout.splitlines()), strict=True):
        assert line["id"] == case["id"]
        check_parse(case, line)


def test_parse_names_a_wrong_line_and_goes_on():
    result = baton("parse", stdin='{"family": "kimi", "output": ""}\n{"family": "plain", "output": "Hi"}')
    assert (result.returncode, json.loads(result.stdout)["content"]) == (1, "Hi")
    assert "line 1: `family`" in result.stderr


def test_check_says_where_each_fact_comes_from():
    result = baton("check", smol_folder())
    assert result.returncode == 0
    assert "template   tokenizer_config.json" in result.stdout
    assert (
        "2 '<|im_end|>' from the family plain, the tokenizer's eos_token, config.json, generation_config.json"
        in result.stdout
    )


def test_check_notices_a_wrong_family():
    assert baton("check", reference(KIMI)).returncode == 0
    result = baton("check", reference(KIMI), "--family", "hermes")
    assert (result.returncode, "does not read the template's call" in result.stderr) == (1, True)


def test_check_notices_a_missing_stop_token(tmp_path):
    config = {"chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "}
    result = baton("check", variant(tmp_path, tokenizer_config=config))
    assert (result.returncode, "No stop token" in result.stderr) == (1, True)


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = baton("serve", smol_folder(), "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert "Cannot listen on 127.0.0.1" in result.stderr


def test_what_check_prints_is_a_family_that_parse_can_use(tmp_path):
    folder = format_folder(FORMATS["python"], tmp_path)
    printed = baton("check", folder)
    assert (printed.returncode, "# From the template's turn with reasoning." in printed.stdout) == (0, True)
    (file := tmp_path / "family.yaml").write_text(printed.stdout)
    output = "<muse>Hm.</muse><|acts|>[f(a='\\u00e9\\'', b=(1, None,))]<|/acts|><|over|>More."
    line = json.dumps({"output": output, "request": {"tools": [{"function": {"name": "f"}}]}})
    parsed = json.loads(baton("parse", "--model", folder, "--family", file, stdin=line).stdout)
    assert (parsed["reasoning"], parsed["content"]) == ("Hm.", None)
    assert [json.loads(call["arguments"]) for call in parsed["tool_calls"]] == [{"a": "é'", "b": [1, None]}]


def test_check_fails_a_model_whose_calls_cannot_be_read(tmp_path):
    result = baton("check", format_folder(UNREADABLE, tmp_path))
    assert (result.returncode, "No format fits its tool calls" in result.stderr) == (1, True)
