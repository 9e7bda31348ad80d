"""DeepSeek V3.1. Its markers use U+FF5C and U+2581."""

from deployments.families.base import Family

FAMILY = Family(
    name="deepseek_v31",
    clues=("<｜Assistant｜>", "<｜tool▁sep｜>"),
    model_types=("deepseek_v3",),
    end_tokens=("<｜end▁of▁sentence｜>",),
    reasoning=("<think>", "</think>"),
    markers=(
        "<｜User｜>",
        "<｜Assistant｜>",
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁outputs▁begin｜>",
        "<｜tool▁outputs▁end｜>",
        "<｜tool▁output▁begin｜>",
        "<｜tool▁output▁end｜>",
        "｜DSML｜",
    ),
)
