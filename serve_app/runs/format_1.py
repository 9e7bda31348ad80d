"""A run's journal as store format 1 has it: the plan as a JSON object, and then JSON arrays of steps.

    {"envelope": {...}, "prompt": {"model": "m", "sequences": [{"choice": 0, "prompt_ids": [1, 4093], ...}], ...}, ...}
    [[0, ""], [1, 0, [504], [[1, "text", "", ""], [2, "The"]]]]

Other releases read and write these records, so no encoded name, tag, order or default here may change. For that reason
this module imports nothing from `deployments.contracts`. `journal.py` converts between the two. The classes that come
from `tools.records` never cross a process, so they are stored as they are, under the same rule.

A class that is encoded as an object can gain a field, because an older release ignores it. Give it the default
`msgspec.UNSET`, and list it as `optional` in its conversion, so that a run which does not use it is stored as before.
One that is encoded as an array can gain a last element through a subclass, as `StoredFirstBatch` does.
"""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field

from serve_app.tools.records import ApprovedCall, ClientTool, LoopLimits, LoopStep, ToolSelector, ToolSource


class StoredToolCall(Struct):
    id: str
    name: str
    arguments: str


class StoredMedia(Struct):
    kind: Literal["image", "pdf"]
    key: str
    source: str | None = None
    is_low_detail: bool = False
    index: int = 0
    param: str | None = None


class StoredImage(Struct):
    key: str
    media: StoredMedia
    grid: tuple[int, int]
    length: int
    offset: int = 0


class StoredSources(Struct):
    files: dict[str, str]
    route: int | None = None


class StoredMessage(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[StoredToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    parts: list[str | StoredMedia] | UnsetType = UNSET


class StoredTool(Struct):
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False
    param: str | None = None
    native: str | None = None


class StoredFormat(Struct):
    kind: Literal["json_schema", "regex", "choice", "grammar", "structural_tag"]
    value: Any
    param: str
    name: str | None = None


class StoredConstraints(Struct):
    tool_choice: Literal["auto", "none", "required", "named"] = "auto"
    allowed_tools: list[str] | None = None
    parallel_calls: bool = True
    format: StoredFormat | None = None
    reasoning_budget: int | None = None


class StoredChatInput(Struct):
    messages: list[StoredMessage]
    tools: list[StoredTool] = field(default_factory=list)
    ending: Literal["new_turn", "open_turn", "closed"] = "new_turn"
    reasoning_effort: str | None = None
    format: StoredFormat | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)


class StoredSampling(Struct):
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0


class StoredDecoding(Struct):
    min_tokens: int = 0
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: list[int] | None = None
    logprobs: int | None = None
    priority: int = 0
    cache_salt: str | None = None


class StoredOutput(Struct):
    stop: list[str] = field(default_factory=list)
    include_stop: bool = False
    skip_special_tokens: bool = True
    echo: bool = False


class StoredTruncation(Struct):
    tokens: int | None
    side: Literal["left", "right", "turns"] = "left"


class StoredRequest(Struct):
    model: str
    inputs: list[StoredChatInput | str | list[int]]
    n: int = 1
    max_tokens: int | None = None
    seed: int | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    decoding: StoredDecoding = field(default_factory=StoredDecoding)
    output: StoredOutput = field(default_factory=StoredOutput)
    constraints: StoredConstraints = field(default_factory=StoredConstraints, name="shape")
    add_special_tokens: bool = False
    truncation: StoredTruncation | None = None
    cache_key: str | None = None


class StoredSequence(Struct):
    choice: int
    prompt_ids: list[int]
    max_tokens: int
    seed: int | None = None
    generated_ids: list[int] = field(default_factory=list)


class StoredPrompt(Struct):
    model: str
    sequences: list[StoredSequence]
    sampling: StoredSampling = field(default_factory=StoredSampling)
    decoding: StoredDecoding = field(default_factory=StoredDecoding)
    output: StoredOutput = field(default_factory=StoredOutput)
    constraints: StoredConstraints = field(default_factory=StoredConstraints, name="shape")
    tools: list[StoredTool] = field(default_factory=list)
    start: Literal["raw", "content", "either", "reasoning"] = "raw"
    past_calls: int = 0
    is_admitted: bool = False
    trace: dict[str, str] = field(default_factory=dict)
    affinity: tuple[list[int], int | None, bool] = field(default_factory=lambda: ([], None, False))
    images: list[StoredImage] | UnsetType = UNSET
    sources: StoredSources | UnsetType = UNSET


class StoredLoopPlan(Struct):
    request: StoredRequest
    sources: list[ToolSource]
    picks: list[ToolSelector]
    approved: list[ApprovedCall]
    limits: LoopLimits


class StoredPlan(Struct):
    envelope: dict[str, Any]
    prompt: StoredPrompt | None = None
    client_tools: dict[str, ClientTool] = field(default_factory=dict, name="callees")
    conversation_input: list[dict[str, Any]] = field(default_factory=list)
    loop: StoredLoopPlan | None = None
    owner: str | UnsetType = UNSET


class StoredCandidate(Struct, array_like=True):
    token_id: int
    data: bytes
    logprob: float | None


class StoredTokenLogprob(Struct, array_like=True):
    token: StoredCandidate
    top: list[StoredCandidate]
    offset: int


class StoredUsage(Struct, array_like=True):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


class StoredEcho(Struct, array_like=True, tag=0):
    text: str
    logprobs: list[StoredTokenLogprob] | None


class StoredPartStart(Struct, array_like=True, tag=1):
    kind: Literal["reasoning", "text", "tool_call"]
    call_id: str = ""
    name: str = ""


class StoredPartDelta(Struct, array_like=True, tag=2):
    text: str


class StoredPartEnd(Struct, array_like=True, tag=3):
    pass


class StoredFinish(Struct, array_like=True, tag=4):
    reason: Literal["stop", "length", "tool_calls"]
    stop: str | int | None
    usage: StoredUsage


class StoredAccepted(Struct, array_like=True, tag=0):
    replica: str = ""


class StoredBatch(Struct, array_like=True, omit_defaults=True, tag=1):
    choice: int
    token_ids: list[int]
    events: list[StoredEcho | StoredPartStart | StoredPartDelta | StoredPartEnd | StoredFinish]
    logprobs: list[StoredTokenLogprob] | None = None
    work_us: int = 0


class StoredFirstBatch(StoredBatch, tag=1):
    """Only a choice's first batch is written with this element. Every batch is read as this class."""

    prompt_usage: StoredUsage | None = None


StoredStep = StoredAccepted | StoredFirstBatch | LoopStep
