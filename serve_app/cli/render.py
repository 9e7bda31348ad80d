"""`baton render` prints the prompt for a Chat request. It needs neither Ray nor weights."""

import argparse
import sys

import msgspec

from deployments.generate.stop_tokens import end_token_ids, stop_token_ids
from deployments.model.loading import Model
from deployments.preprocess.preprocessor import Preprocessor
from serve_app.api.chat.reader import read_chat
from serve_app.build.resolve import resolve
from serve_app.cli.model_options import model_settings
from serve_app.http.body import json_object
from serve_app.settings.application import read_settings


def named_model(options: argparse.Namespace) -> Model:
    [settings] = read_settings({"models": [model_settings(options)]}).models
    # No engine is started. Naming vLLM lets any `engine_args` pass, whereas the other engines refuse unknown ones.
    return resolve(settings, "vllm")


def render(options: argparse.Namespace) -> None:
    model = named_model(options)
    body = read_chat(json_object(sys.stdin.buffer.read()))
    preprocessor = Preprocessor(model)
    prompt = preprocessor.prepare(body.request(model.spec.name))
    result = {
        "family": model.family.name,
        "prompt": preprocessor.render(body.conversation()),
        "token_ids": prompt.sequences[0].prompt_ids,
        "stop_token_ids": sorted(stop_token_ids(end_token_ids(model), prompt.decoding)),
        "starts_in_reasoning": prompt.start == "reasoning",
    }
    sys.stdout.buffer.write(msgspec.json.encode(result) + b"\n")
