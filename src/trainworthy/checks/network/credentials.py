"""The logins that a job needs only once it has started: to push its model, and to log."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainworthy.checks.network import faults
from trainworthy.context import Context
from trainworthy.facts import hub, wandb
from trainworthy.job import Job
from trainworthy.outcome import Outcome, failed, passed, skipped, warned
from trainworthy.registry import check
from trainworthy.textfile import UnreadableFileError
from trainworthy.units import listing
from trainworthy.values import dig

if TYPE_CHECKING:
    from trainworthy.facts.web import Fault

HUB, WANDB = "Hugging Face Hub", "Weights & Biases"
PRESENCE = "trainer.credentials"
_HUB_FIX = "run hf auth login, or set HF_TOKEN, with a token that may write"
_WANDB_FIX = "run wandb login, or set WANDB_API_KEY; WANDB_MODE=offline needs no key"


def _needs_none(job: Job) -> str | None:
    if job.launch.pushes or job.launch.wandb:
        return None
    return f"the job neither pushes to the Hub nor logs to {WANDB}"


@check(PRESENCE, where="tool", uses=["facts.packages"], skip_if=_needs_none)
def present(job: Job, context: Context) -> Iterator[Outcome]:
    """A job that pushes to the Hub, or logs to Weights & Biases, has a login for it.

    Without one it crashes or waits at a prompt, after the queue and the loading of the model. A
    login counts if it is in a variable, in the job's arguments or config, or saved by the service's
    own `login`. One that the script's code supplies is not seen: `--ignore` this check then.
    """
    variables = context.variables
    if job.launch.pushes:
        yield replace(_hub_presence(job, variables), subject=HUB)
    if job.launch.wandb == "yes" or (
        job.launch.wandb and "wandb" in context.data("facts.packages")
    ):
        yield replace(_wandb_presence(job, variables), subject=WANDB)
    elif not job.launch.pushes:
        yield skipped("wandb is not installed, so the job does not log there", applies=False)


@check(
    "network.credentials",
    where="tool",
    uses=[PRESENCE, "network.hub"],
    skip_if=lambda job: faults.without_network(job) or _needs_none(job),
)
def valid(job: Job, context: Context) -> Iterator[Outcome]:
    """The Hub and Weights & Biases accept the job's logins.

    Each is asked whose login it is, and nothing is written. A Hub token that may only read fails,
    and so does one whose owner is no part of the namespace of `hub_model_id`. What a fine-grained
    token may do to one repository is not judged.
    """
    for result in context.results(PRESENCE):
        if not result.data.get("has_secret"):
            blocker = context.blocker(PRESENCE, subject=result.subject)
            yield blocker or skipped("there is no login to try", subject=result.subject)
            continue
        context.progress(f"asking {result.subject} about the job's login")
        ask = _ask_hub if result.subject == HUB else _ask_wandb
        yield replace(ask(job, context), subject=result.subject)


def _hub_presence(job: Job, variables: Mapping[str, str]) -> Outcome:
    if name := hub.offline_variable(variables):
        summary = f"The job pushes to the Hub, and {name} forbids that, so it will crash."
        return failed(summary, fix=f"unset {name}, or leave out push_to_hub")
    if job.launch.push_token or hub.token(variables):
        return passed("it has a token to push with", headline="Hub token", has_secret=True)
    summary = "The job pushes to the Hub and has no token, so it will crash with a 401."
    return _absence(job, "HF_TOKEN", summary, _HUB_FIX)


def _wandb_presence(job: Job, variables: Mapping[str, str]) -> Outcome:
    if wandb.is_offline(variables):
        return passed("it is offline or off, and needs no key", headline="wandb offline")
    try:
        if wandb.api_key(variables):
            return passed("it has an API key", headline="wandb key", has_secret=True)
        cause, fix = "", _WANDB_FIX
    except UnreadableFileError as error:
        cause, fix = f" ({error})", f"mend that file; or {_WANDB_FIX}"
    if variables.get("WANDB_IDENTITY_TOKEN_FILE") or variables.get("WANDB_ANONYMOUS") == "must":
        return passed("it logs in without an API key", headline="wandb login")
    if (mode := wandb.setting("mode", variables)).lower() not in ("", "online", "run", "shared"):
        cause += f" (wandb knows no mode {mode[:40]!r})"
    found = f"The job logs to {WANDB} (wandb) and has no API key{cause}"
    return _absence(job, "WANDB_API_KEY", f"{found}, so it will crash or wait at a prompt.", fix)


def _absence(job: Job, variable: str, summary: str, fix: str) -> Outcome:
    if variable in job.launch.unknown_variables:
        return skipped(f"{variable} gets its value only when the job runs")
    if "*" in job.launch.unknown_variables:
        return warned(f"{summary} A file that it sources may still set {variable}.", fix=fix)
    return failed(summary, fix=fix)


def _ask_hub(job: Job, context: Context) -> Outcome:
    if blocker := faults.unreachable(context, "network.hub"):
        return blocker
    variables = context.variables
    site = faults.Endpoint("the Hub", hub.endpoint(variables), "HF_ENDPOINT", _HUB_FIX, "")
    token = job.launch.push_token or hub.token(variables)
    answer = _ask(job, variables, site, f"{site.url}/api/whoami-v2", token=token)
    return answer if isinstance(answer, Outcome) else judge_account(answer, job.launch.hub_model_id)


def judge_account(account: Mapping[str, Any], model_id: str | None) -> Outcome:
    """`account` is the Hub's answer to whoami."""
    user, organisations = account.get("name"), account.get("orgs")
    if dig(account, "auth", "accessToken", "role") == "read":
        return failed(f"The token of {user} may only read, so the push will fail.", fix=_HUB_FIX)
    owner = (model_id or "").rpartition("/")[0]
    if owner and isinstance(organisations, list):
        names = [str(name) for name in (user, *(dig(each, "name") for each in organisations))]
        if owner.lower() not in map(str.lower, names):
            # A fine-grained token is not always told all of its owner's organisations.
            is_sure = dig(account, "auth", "accessToken", "role") == "write"
            summary = f"The job pushes to {model_id}, and its token belongs to {listing(names)}."
            fix = "correct hub_model_id, or use a token of that namespace"
            return (failed if is_sure else warned)(summary, fix=fix)
    return passed(f"the Hub knows the token as that of {user}", headline="Hub token valid")


def _ask_wandb(job: Job, context: Context) -> Outcome:
    from urllib.parse import quote

    variables = context.variables
    site = faults.Endpoint(WANDB, wandb.endpoint(variables), "WANDB_BASE_URL", _WANDB_FIX, "")
    login = f"://api:{quote(wandb.api_key(variables) or '', safe='', errors='replace')}@"
    url = site.url.replace("://", login, 1) + "/graphql"
    query = json.dumps({"query": "query Viewer { viewer { id entity } }"})
    answer = _ask(job, variables, site, url, json_body=query)
    if isinstance(answer, Outcome):
        return answer
    if not dig(answer, "data", "viewer"):
        return failed(f"{WANDB} does not know the job's key, so it will crash.", fix=_WANDB_FIX)
    return passed(f"{WANDB} accepts the key", headline="wandb key valid")


def _ask(
    job: Job, variables: Mapping[str, str], site: faults.Endpoint, url: str, **more: Any
) -> dict[str, Any] | Outcome:
    from trainworthy.facts import routes, urls, web

    site = site._replace(url=urls.shown(site.url), unneeded="The job's login was not tried.")
    try:
        answer = web.ask(url, routes.Route(variables), seconds=faults.request_seconds(job), **more)
        content = json.loads(answer.body)
    except web.Fault as fault:
        return _judge_fault(fault, site, variables)
    except (ValueError, RecursionError):
        content = None
    if isinstance(content, dict):
        return content
    summary = f"{site.role} at {site.url} does not answer in JSON. {site.unneeded}"
    return warned(summary, fix=f"check {site.setting}, and any proxy's login page")


def _judge_fault(fault: Fault, site: faults.Endpoint, variables: Mapping[str, str]) -> Outcome:
    if fault.step != "status" or fault.status not in (401, 403):
        return faults.judge_fault(fault, site, variables)
    summary = (
        f"{site.role} at {site.url} rejects the job's login: it {fault}, so the job will crash."
    )
    return failed(summary, fix=site.login_fix, http_status=fault.status)
