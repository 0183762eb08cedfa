"""The settings of `builtin:judge`."""

from urllib.parse import urlsplit

from pydantic import Field, field_validator

from megarl.config.section import Amount, Count, Positive, Section

JUDGE = "builtin:judge"
KEY_VARIABLE = "MEGARL_JUDGE_KEY"  # a key is no setting, because settings are saved with the run


class Judge(Section):
    """A model behind an OpenAI-style server, which grades responses."""

    url: str | None = Field(
        None, description="The server of `builtin:judge`, such as `http://localhost:8000/v1`."
    )
    model: str | None = Field(None, description="The judge's name on that server.")
    rubric: str = Field(
        "Grade how correct and how helpful the response is.",
        description="What the judge is told to look for.",
    )
    max_score: Positive = Field(
        10.0, description="The judge grades from 0 to this, which becomes a score of 1."
    )
    max_tokens: Count | None = Field(
        None, description="The judge's longest reply. `null`: the server's limit."
    )
    temperature: Amount | None = Field(
        0.0, description="The judge's temperature. `null`: the server's."
    )

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if "@" in url or parts.query or parts.fragment:
            raise ValueError(
                "reward.judge.url is saved with the run, so it can't hold a password or a query. "
                f"Remove that, and put the key in the variable {KEY_VARIABLE}."
            )
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("reward.judge.url must be like http://localhost:8000/v1.")
        return url
