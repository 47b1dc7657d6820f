"""`tiller explain`. It loads no model, and runs none of a session's code."""

import json
from dataclasses import replace
from typing import Annotated

import typer

from engine.core.control import Control
from engine.core.errors import InputError
from sessions.diagnoses.explain_wording import SENTENCES, describe_explanation, payment_rows, phrase_label, phrase_rows
from sessions.diagnoses.explaining import Explanation, explain_behaviour, explain_growth
from sessions.rollouts.query_words import parse_query
from sessions.store.home import find_session
from tiller.commands.options import AsJson, Run
from tiller.output.chart import column_chart
from tiller.output.tables import print_table


def explain(
    name: Run,
    pattern: Annotated[str | None, typer.Option("--regex", help="A regular expression for the behaviour.")] = None,
    typed: Annotated[
        str | None, typer.Option("--search", metavar="QUERY", help="Words and filters, as in 'sorry tokens:>50'.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show when a behaviour spread, and which reward paid for it. With no pattern, find the phrases that grew most."""
    session = find_session(name)
    if pattern is None and typed is None:
        _print_growth(explain_growth(session, Control()), as_json)
        return
    query = parse_query(typed or "")
    if query.held_out or (pattern and query.pattern) or not (pattern or (typed or "").strip()):
        raise InputError("Give one pattern or search, of the completions that were trained on; or give neither.")
    explanation = explain_behaviour(session, replace(query, pattern=pattern or query.pattern), Control())
    if as_json:
        print(json.dumps(explanation.to_json()))
    else:
        _print_explanation(explanation)


def _print_growth(explanations: list[Explanation], as_json: bool) -> None:
    if as_json:
        phrases = [
            {"phrase": phrase.text, "pattern": phrase.pattern, "before": phrase.before, "after": phrase.after}
            | {key: value for key, value in each.to_json().items() if key != "steps"}
            for each in explanations
            if (phrase := each.phrase)
        ]
        print(
            json.dumps(
                (explanations[0].to_json() if explanations else {"steps": [], "rewards": {}}) | {"phrases": phrases}
            )
        )
    elif explanations and (first := explanations[0].phrase):
        print_table(phrase_rows(explanations))
        print(f"\nThe share of completions with {phrase_label(first)}:")
        _print_explanation(explanations[0])
    else:
        print(SENTENCES["no_growth"])


def _print_explanation(explanation: Explanation) -> None:
    if explanation.example is not None:
        print("\n".join(column_chart(explanation.shares, explanation.onset.step if explanation.onset else None)))
    print("\n".join(describe_explanation(explanation)))
    if any(payment.groups for payment in explanation.payments):
        print()
        print_table(payment_rows(explanation))
