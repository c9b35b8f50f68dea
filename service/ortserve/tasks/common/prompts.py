"""Text that a model expects around its input, such as `query: `."""

from pydantic import BaseModel, Field

from ortserve.tasks.common.values import TextParameters


class PromptParameters(TextParameters):
    prompt_name: str | None = Field(None, description="One of the model's prompts, in place of its default.")


class ChatTemplate(BaseModel):
    """A model's chat template, rendered at the build with the places of its texts left open."""

    parts: list[str | int]  # a number stands for the first or the second text
    trimmed: list[int] = []  # the texts that lose the white space around them
    ending: list[int] = []  # token ids that stay at the end when the texts are cut

    def filled(self, *texts: str) -> str:
        return "".join(self.pieces(*texts))

    def pieces(self, *texts: str) -> list[str]:
        """One for each of its `parts`."""
        values = [text.strip() if number in self.trimmed else text for number, text in enumerate(texts)]
        return [part if isinstance(part, str) else values[part] for part in self.parts]


class Prompt(BaseModel):
    text: str = ""  # goes before the first text, unless there is a template, which holds it
    tokens: int = 0  # how many at the start of a row are left out of pooling
    template: ChatTemplate | None = None
