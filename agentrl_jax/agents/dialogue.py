"""An environment in one model's words: its prompts, its protocol and its answers."""

from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs.environment import PROTOCOLS, Environment, Move, tools_of
from agentrl_jax.envs.worlds import Worlds
from agentrl_jax.text.answer_formats import ANSWER_FORMATS
from agentrl_jax.text.chat import Chat, Message
from agentrl_jax.text.native import JsonProtocol
from agentrl_jax.text.protocols import ToolCall, ToolProtocol
from agentrl_jax.text.tags import PAPER_FRAME, SEARCH_R1_FRAME, TagProtocol


class Dialogue:
    """`format` names the answer format. A world takes no answer, and has none."""

    def __init__(self, env: Environment, chat: Chat):
        self._instruction, self.tools = env.instruction, tools_of(env)
        self.worlds = Worlds(env.world, env.fork) if env.world else None
        self.schemas = [tool.schema for tool in self.tools.values()]
        self.schemas += [self.worlds.schema()] if self.worlds else []
        self.protocol: ToolProtocol
        if env.protocol == "json":
            self.protocol = JsonProtocol(chat, self.schemas)
        else:
            frame = SEARCH_R1_FRAME if env.protocol == "search_r1" else PAPER_FRAME
            self.protocol = TagProtocol(chat, self.schemas, frame)
        self.format = None if env.world else env.answer_format or PROTOCOLS[env.protocol]
        self.system_prompt = self._guide() if env.system_prompt is None else env.system_prompt

    def messages(self, question: str) -> tuple[Message, ...]:
        """The prompt."""
        if "{question}" in self._instruction:
            text = self._instruction.replace("{question}", question)
        else:
            text = "\n\n".join(filter(None, (self._instruction, question)))
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        return (*system, {"role": "user", "content": text})

    def read_answer(self, response: str, last_turn: str) -> str | None:
        """The paper's format reads the whole response, and the others its last turn."""
        if not self.format:
            return None
        return ANSWER_FORMATS[self.format].read(response if self.format == "paper" else last_turn)

    def write(self, move: Move) -> str:
        """A demonstration's turn."""
        text = f"<think>{move.thought}</think>" if move.thought or self.format == "paper" else ""
        if move.tool:
            if move.tool not in (schema.name for schema in self.schemas):
                raise UsageError(f"A demonstration calls {move.tool!r}, which is no tool.")
            return self.protocol.write(ToolCall(move.tool, move.arguments), text)
        if move.answer is None or not self.format:
            return text
        return text + ANSWER_FORMATS[self.format].write(str(move.answer))

    def _guide(self) -> str:
        lead = "Act until the task is done." if self.worlds else "Answer the question."
        ending = ANSWER_FORMATS[self.format].guide if self.format else ""
        return "\n".join(filter(None, (lead, self.protocol.guide, ending)))


def opening(*parts: str) -> str:
    """What stands for the question: with a hint before it, or a world's observation after."""
    return "\n\n".join(filter(None, parts))
