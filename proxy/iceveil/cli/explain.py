"""`iceveil explain`."""

import asyncio

import click

from iceveil.cli.asking import Question, asking, pass_question
from iceveil.cli.explanation import Explanation, explain_access, explanation_json, print_explanation
from iceveil.cli.output import json_option, print_json


@click.command()
@pass_question
@json_option
def explain(question: Question, as_json: bool) -> None:
    """Show whether a caller could read and write TABLE, and what each policy folds to for them."""
    explanation = asyncio.run(explain_question(question))
    if as_json:
        print_json({"ok": True, **explanation_json(explanation)})
    else:
        print_explanation(explanation)


async def explain_question(question: Question) -> Explanation:
    """Opens the runtime for just this."""
    async with asking(question) as opened:
        return await explain_access(opened)
