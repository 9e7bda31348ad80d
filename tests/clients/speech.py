"""What the scripted models say to the clients, in each family's own syntax."""

import json

from tests.support.scripted import call

PATCH = "*** Begin Patch\n*** Update File: tides.txt\n@@\n-Brest 11:40\n+Brest 12:55\n*** End Patch\n"
ANSWER = "11:40 in Brest, 12:10 in Cork."


def kimi(thought, text, name, arguments, index):
    section = (
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>"
        f"{json.dumps(arguments)}<|tool_call_end|><|tool_calls_section_end|>"
    )
    return f"{thought}</think>{text or section}"


def gpt_oss(thought, text, name, arguments, _):
    header = f"commentary to=functions.{name} <|constrain|>json"
    last = f"final<|message|>{text}" if text else f"{header}<|message|>{json.dumps(arguments)}<|call|>"
    return f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>{last}"


def qwen(thought, text, name, arguments, _):
    # Without line breaks, as the tests' template writes a call.
    return f"<think>{thought}</think>" + (text or call(name, **arguments).replace("\n", ""))


def script(speak, notes):
    """Each line waits for text that only the result of the step before it can bring."""

    def calls(when, index, name, **arguments):
        return {"when": when, "output": speak(f"I need {name}.", "", name, arguments, index)}

    def says(when, text):
        return {"when": when, "output": speak("That is all.", text, "", {}, 0)}

    return [
        says("Say ahoy.", "Ahoy."),
        calls("When is high water in Brest and Cork?", 0, "get_tide", port="Brest"),
        calls("11:40", 1, "get_tide", port="Cork"),
        says("12:10", ANSWER),
        calls("Correct the tide table.", 0, "apply_patch", input=PATCH),
        calls("M tides.txt", 1, "exec_command", cmd="tr a-z A-Z < tides.txt | tee loud.txt"),
        says("BREST 12:55", "Corrected."),
        calls("What do my notes say?", 0, "Read", file_path=str(notes)),
        says("The lock opens at dawn", "Be there at dawn."),
        calls("Read the portrait.", 0, "Read", file_path=str(notes.with_name("admiral.jpg"))),
        calls("View the portrait.", 0, "view_image", path=str(notes.with_name("admiral.jpg"))),
        says("<|media_end|>", "An admiral."),
    ]
