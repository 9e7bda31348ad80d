"""`tests/api/test_every_field.py` does the same for the SDKs' request types."""

import pkgutil

import pytest

from tests.support.decisions import decided

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(
    ("api", "request_type"),
    [
        ("chat", "openai.chat_completion.protocol:ChatCompletionRequest"),
        ("completions", "openai.completion.protocol:CompletionRequest"),
        ("responses", "openai.responses.protocol:ResponsesRequest"),
        ("messages", "anthropic.protocol:AnthropicMessagesRequest"),
    ],
)
def test_every_field_of_vllms_is_decided(api, request_type):
    fields = pkgutil.resolve_name(f"vllm.entrypoints.{request_type}").model_fields
    assert fields.keys() - decided(api, "request") == set()
