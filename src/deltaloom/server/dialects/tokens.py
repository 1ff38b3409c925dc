"""/tokenize and /detokenize, with the field names of both vLLM and llama.cpp."""

from pydantic import AliasChoices, Field

from deltaloom.engine.budget import text_bytes
from deltaloom.errors import RequestError
from deltaloom.llm import LLM
from deltaloom.server.dialects.chat import ChatMessage, ChatPrompt, chat_messages
from deltaloom.server.dialects.fields import Many, QueryBody, TokenIds
from deltaloom.server.job import Json


class TokenizeBody(QueryBody, ChatPrompt):
    """The ids of a raw prompt, or of the prompt that a chat completion would use."""

    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    messages: Many[ChatMessage] | None = None

    def answer(self, llm: LLM) -> Json:
        if self.messages is not None:
            tokens = llm.chat_tokens(chat_messages(self.messages), **self.prompt_settings())
        elif self.prompt is not None:
            if len(self.prompt.encode()) > (most := text_bytes(llm.context)):
                raise RequestError(f"the text has more than the limit of {most} bytes; tokenise it in parts")
            tokens = llm.tokenize(self.prompt)
        else:
            raise RequestError('give a "prompt" or "messages"')
        return {"tokens": tokens, "count": len(tokens), "max_model_len": llm.context}


class DetokenizeBody(QueryBody):
    """The text of token ids."""

    tokens: TokenIds

    def answer(self, llm: LLM) -> Json:
        return dict.fromkeys(("prompt", "content"), llm.detokenize(self.tokens))
