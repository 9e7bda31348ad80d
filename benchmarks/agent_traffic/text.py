"""Seeded text of a chosen length in tokens, in several scripts."""

import random
from collections.abc import Callable, Sequence
from functools import partial

Encode = Callable[[str], Sequence[int]]
ARROW = "ASCII with an arrow"

_ENGLISH = (
    "the a of to in is that for with this when should before after every request function module returns value "
    "change because test file error check first then configuration directory existing argument result contains "
    "implementation otherwise running without connection instead missing expected already message which reads"
)
_NAMES = (
    "request response buffer index options handler result config client session timeout payload record cursor "
    "context message stream parser token offset length status headers logger items value target source worker"
)
_CHINESE = (
    "我们 需要 检查 这个 函数 返回 结果 文件 配置 测试 错误 修改 之后 之前 因为 所以 如果 没有 已经 可以 应该 "
    "请求 连接 数据库 参数 目录 模块 实现 运行 失败 成功 问题 代码 用户 服务器 缓存 读取 写入 删除 添加 首先 "
    "然后 但是 的 了 在 是 和 中 把 时候 消息 内容 版本 接口 日志 超时 线程 内存 处理 发现 确认 方法 对象 "
    "列表 字段 默认 支持"
)
_RUSSIAN = (
    "и в не на что это для если после перед нужно проверить функция возвращает значение файл ошибка тест запрос "
    "настройка каталог модуль результат изменить потому уже соединение сообщение сначала затем данные сервер"
)
_CODE = (
    "def {0}_{1}(self, {2}: dict[str, int], {3}=None) -> list[str]:",
    '    {0}_{1} = self.{2}.get("{3}", [])',
    "    if not {0}.{1} or len({2}_{3}) > {n}:",
    '        raise ValueError(f"The {0} has no {1}: {{{2}.{3}!r}}")',
    "    for {0}, {1} in enumerate({2}.{3}):",
    "        {0}[{1}].append({{'{2}': {3}}})",
    "    return await {0}_{1}({2}, {3})",
    "src/{0}/{1}_{2}.py:{n}:\tassert {3} is not None",
    "    # {sentence}",
    "    # {sentence}",
    '    """{sentence}"""',
)
_LINES = 2000


def _sentence(words: str, chance: random.Random, space: str = " ", ends: Sequence[str] = ".") -> str:
    return space.join(chance.choices(words.split(), k=chance.randint(6, 16))).capitalize() + chance.choice(ends)


def _code(chance: random.Random) -> str:
    names = chance.choices(_NAMES.split(), k=4)
    return chance.choice(_CODE).format(*names, n=chance.randrange(1000), sentence=_sentence(_ENGLISH, chance))


_english = partial(_sentence, _ENGLISH)
_chinese = partial(_sentence, _CHINESE, space="", ends="。。，：")
_russian = partial(_sentence, _RUSSIAN, ends=(".", ".", " ✅", " 🚀"))
SCRIPTS = {
    "ASCII": (_english, _code),
    ARROW: (_english, _code),
    "Chinese": (_chinese, _chinese),
    "Cyrillic with emoji": (_russian, _russian),
}
"""How each writes a line of prose, and a line of a file."""


class _Lines:
    """Lines whose tokens are counted once, so that a text of any length needs no tokenizer."""

    def __init__(self, line: Callable[[random.Random], str], encode: Encode) -> None:
        chance = random.Random(0)
        self._lines = [(text := line(chance) + "\n", len(encode(text))) for _ in range(_LINES)]

    def write(self, chance: random.Random, tokens: int) -> tuple[str, int]:
        """At least one line, and how many tokens the text really has."""
        lines, total = [], 0
        while not lines or total < tokens:
            line, count = chance.choice(self._lines)
            lines.append(line)
            total += count
        return "".join(lines), total


class Text:
    def __init__(self, script: str, encode: Encode) -> None:
        self.encode = encode
        self.prose, self.file = (_Lines(line, encode).write for line in SCRIPTS[script])
        self.result_mark = "1→" if script == ARROW else ""
        """What each tool result begins with. Claude Code numbers a file's lines in this way."""
