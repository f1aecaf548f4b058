"""The services that a job logs in to, and how to log in to each."""

from typing import NamedTuple

from trainworthy.core.job import Job

HUB, WANDB = "Hugging Face Hub", "Weights & Biases"
HUB_FIX = "run hf auth login, or set HF_TOKEN, with a token that may write"
WANDB_FIX = "run wandb login, or set WANDB_API_KEY; WANDB_MODE=offline needs no key"


class Login(NamedTuple):
    """The job has a secret for this service. The secret itself stays where it is."""

    service: str


def why_no_login_is_needed(job: Job) -> str | None:
    if job.launch.pushes or job.launch.wandb:
        return None
    return f"the job neither pushes to the Hub nor logs to {WANDB}"
