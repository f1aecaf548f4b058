"""Small, fixed inputs through a loaded model. Each reading is plain data for `checks.model`."""

from __future__ import annotations

import inspect
import math
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from trainworthy.probes.model_loading import WEIGHT_DTYPES, text_config

if TYPE_CHECKING:
    from trainworthy.probes.tokenizer_kinds import Tokenizer

Row = tuple[int, ...]
Reading = dict[str, Any]

PROSE = (
    "The train left the station early in the morning, and most of the people on board were still"
    " half asleep. By the time it reached the coast, the sun was high in the sky, and the children"
    " had begun to ask when they would be able to see the sea."
)
_TEXTS = ("Good morning.", "今日は良い天気です。🙂", "안녕하세요, the weather is fine today.")
_LENGTHS = (6, 11, 16)  # unequal, so that the batch is padded; short, since each token takes time
_COPIED = 40
_CHAT = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Good morning."}]
_UNTRAINED_ROW = 1e-12  # Llama 3's reserved tokens hold 1e-21, not zero
_UNTRAINED_NORM = 0.05  # a few steps move a norm's weights by less; pretraining, by far more


class NotApplicableError(Exception):
    """The message says why a probe does not suit this model."""


class Pass(NamedTuple):
    """One forward pass, in fp32 on the CPU."""

    hidden: torch.Tensor  # (rows, tokens, width), of the last layer
    widths: set[int]  # of all layers
    logits: torch.Tensor | None
    loss: float | None


@contextmanager
def exact_fp32() -> Iterator[None]:
    """TF32's rounding is above the limits of the self-tests."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


class Runner:
    """A model with its tokenizer, if it has a usable one."""

    def __init__(self, model: Any, tokenizer: Tokenizer | None, device: str, dtype: str) -> None:
        self.whole, self.device, self.dtype = model, device, dtype
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.config = text_config(model.config)
        self.is_seq2seq = bool(getattr(model.config, "is_encoder_decoder", False))
        self.kind = _kind(model)
        # Without a language head the body is run alone: a task's head has rules of its own.
        self.model = model if self.kind else getattr(model, "text_model", model.base_model)
        self._tokenizer = tokenizer
        self._passes: dict[object, Pass] = {}

    @cached_property
    def embedding(self) -> Any:
        """An `nn.Embedding`, or an adapter's wrapper of one."""
        takes_text = self.model.main_input_name == "input_ids"
        try:
            found = self.model.get_input_embeddings() if takes_text else None
        except NotImplementedError:
            found = None
        if getattr(getattr(found, "weight", None), "ndim", None) != 2:
            raise NotApplicableError("its input is not text")
        return found

    @property
    def vocab_rows(self) -> int:
        return len(self.embedding.weight)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """None too if its ids overrun the embedding, which the tokenizer's own checks report."""
        if self._tokenizer is None:
            return None
        rows = self._tokenizer.encode_all([PROSE, *_TEXTS])
        fits = all(row and max(row) < self.vocab_rows for row in rows)
        return self._tokenizer if fits else None

    @cached_property
    def bos_id(self) -> int | None:
        return self._special("bos") if self.kind == "decoder" else None

    @cached_property
    def pad_id(self) -> int:
        found = (self._special(role) for role in ("pad", "eos"))
        return next((id for id in found if id is not None), 0)

    @cached_property
    def batch(self) -> tuple[Row, ...]:
        """Rows in three scripts, the shortest first."""
        if self.tokenizer is None:
            rows = [self._random_ids(length) for length in _LENGTHS]
        else:
            rows = self.tokenizer.encode_all(_TEXTS)
        if self.bos_id is not None:
            rows = [row if row[0] == self.bos_id else [self.bos_id, *row] for row in rows]
        limits = [min(length, self._positions) for length in _LENGTHS]
        cut = [(*row[: min(n, len(row)) - 1], row[-1]) for row, n in zip(rows, limits, strict=True)]
        return tuple(sorted(cut, key=len))

    def describe(self) -> Reading:
        layers = getattr(self.config, "num_hidden_layers", None)
        stacks = (each for each in self.model.modules() if isinstance(each, torch.nn.ModuleList))
        stack = next((each for each in stacks if len(each) == layers), ())
        kinds = getattr(self.config, "layer_types", None) or [type(x).__name__ for x in stack]
        tensors = [*self.whole.parameters(), *self.whole.buffers()]
        return {
            "model_class": type(self.whole).__name__,
            "parameters": sum(weight.numel() for weight in self.whole.parameters()),
            "memory_bytes": sum(each.numel() * each.element_size() for each in tensors),
            "hidden_size": getattr(self.config, "hidden_size", None),
            "layers": layers,
            "layer_types": dict(Counter(kinds)),
            "attention": getattr(self.config, "_attn_implementation", None),
            **{f"{role}_id": self._declared(role) for role in ("bos", "pad")},
        }

    def damage(self) -> Reading:
        """The weights that are not finite, and those that are all zero."""
        weights = {k: w.detach() for k, w in self.whole.named_parameters() if w.dtype.itemsize > 1}
        ranges = {k: torch.stack(w.aminmax()).tolist() for k, w in weights.items() if w.numel()}
        return {
            "shapes": {key: tuple(weight.shape) for key, weight in weights.items()},
            "zero": [key for key, ends in ranges.items() if ends == [0, 0]],
            "not_finite": {
                key: int((~weights[key].isfinite()).sum())
                for key, ends in ranges.items()
                if not all(map(math.isfinite, ends))
            },
        }

    def forward(self) -> Reading:
        try:
            done = self.run(self.batch)
        except (ValueError, TypeError, AttributeError):
            others = {"pixel_values", "input_features"} & self._parameters.keys()
            if others and self.kind != "decoder":
                raise NotApplicableError("it needs images or sound beside text") from None
            raise
        real = self._mask(self.batch).bool()
        outputs = [done.hidden] if done.logits is None else [done.hidden, done.logits]
        return {
            "shape": list(done.hidden.shape),
            "widths": sorted(done.widths),
            "expected_width": getattr(self.config, "hidden_size", None),
            # A model may rule a token out with minus infinity.
            "is_finite": bool(
                done.hidden[real].isfinite().all() and (outputs[-1][real] < math.inf).all()
            ),
            "is_padding_finite": bool(done.hidden.isfinite().all()),
            "has_text": self.tokenizer is not None,
            "lacks_start_id": self._lacks_start_id,
        }

    def loss(self) -> Reading:
        self._require_head()
        if self.tokenizer is None:
            raise NotApplicableError("it needs a tokenizer whose ids fit the embedding")
        row = tuple(self.tokenizer.encode(PROSE)[: min(self._positions, 128)])
        if row.count(self.tokenizer.unknown_id) > len(row) / 10:
            raise NotApplicableError("its tokenizer is not for English, and the probe's text is")
        if self.kind == "masked":
            loss = self._masked_loss(row, self.tokenizer.id_of("mask"))
        else:
            loss = self._token_losses(row).mean().item()
        chance = math.log(self.vocab_rows)
        if self.is_seq2seq and loss > chance / 2:
            loss = min(loss, self._filling_loss(row, self.tokenizer))
        return {"loss": loss, "chance": chance, "tokens": len(row), "is_trained": self.is_trained}

    def copy(self) -> Reading:
        if self.kind != "decoder":
            raise NotApplicableError("it is not a decoder with a language head")
        if not self.is_trained:
            raise NotApplicableError("its weights are as good as freshly initialised")
        start = [] if self.bos_id is None else [self.bos_id]
        if len(start) + 2 * _COPIED > self._positions:
            raise NotApplicableError(f"the probe needs {2 * _COPIED + 1} positions")
        losses = self._token_losses((*start, *self._random_ids(_COPIED) * 2))
        return {"loss": losses[1 - _COPIED :].mean().item()}  # nothing foretells the first repeat

    def padding(self) -> Reading:
        short = self.batch[0]
        other_id = next(id for id in self._random_ids(8) if id != self.pad_id)
        padded, swapped = self.run(self.batch), self.run(self.batch, fill=other_id)
        swap = (padded.hidden - swapped.hidden)[self._mask(self.batch).bool()]
        return {
            **difference(padded, self.run((short,)), len(short)),
            "swap": (swap.norm() / padded.hidden[0, : len(short)].norm().clamp(min=1e-30)).item(),
            "has_experts": any("expert" in name for name, _ in self.model.named_modules()),
            "model_type": self.config.model_type,
        }

    def loss_split(self) -> Reading:
        self._require_head()
        if getattr(self.config, "output_router_logits", False):
            raise NotApplicableError("its loss has a term that balances experts over the batch")
        parts = self.batch[:1], self.batch[1:]
        counts = [sum(len(row) - (self.kind == "decoder") for row in part) for part in parts]
        whole, *losses = (self.run(rows).loss for rows in (self.batch, *parts))
        if whole is None:
            raise NotApplicableError("it computes no loss of its own")
        split = sum((loss or 0) * n for loss, n in zip(losses, counts, strict=True)) / sum(counts)
        return {"whole": whole, "split": split}

    def compare(self, other: Any, device: str, dtype: str) -> Reading:
        """The same batch through another copy of the model."""
        twin = Runner(other, self._tokenizer, device, dtype)
        return difference(self.run(self.batch), twin.run(self.batch), len(self.batch[0]))

    def changed_weights(self, other: Any) -> list[str]:
        ours, theirs = self.whole.state_dict(), other.state_dict()
        used = (
            key for key in ours if ".original_module." not in key
        )  # PEFT keeps what it replaced
        return [key for key in used if key not in theirs or not torch.equal(ours[key], theirs[key])]

    def untrained_rows(self, data_text: str) -> Reading:
        """Control tokens with a zero embedding, among those that the template or the data use."""
        tokenizer, rows = self.tokenizer, self.embedding.weight
        if tokenizer is None or not (tokenizer.chat_template or data_text):
            raise NotApplicableError("it has no chat template, and the job names no data file")
        chat = tokenizer.render(_CHAT) if tokenizer.chat_template else PROSE[:40]
        used = {t: id for t, id in tokenizer.control_tokens.items() if id < len(rows)}
        peaks = rows[list(used.values())].detach().float().abs().amax(dim=1).tolist()
        zero = [t for t, peak in zip(used, peaks, strict=True) if peak < _UNTRAINED_ROW]
        zero = [token for token in zero if token in chat or token in data_text]
        if not zero or self.kind != "decoder":
            return {"tokens": zero, "is_gradient_finite": None}
        text = "".join(token for token in zero[:4] if token not in chat) + chat
        ids = [id for id in tokenizer.encode(text, add_special=False) if id < len(rows)]
        return {"tokens": zero, "is_gradient_finite": self._is_gradient_finite(tuple(ids[:64]))}

    @cached_property
    def is_trained(self) -> bool:
        """Norms start at one, or at zero where they are applied as 1 + weight."""
        norms = [
            weight.detach().float()
            for name, weight in self.model.named_parameters()
            if weight.ndim == 1 and re.search(r"(norm|ln)[\w]*\.weight$", name, re.IGNORECASE)
        ]
        return any(min((w - 1).abs().max(), w.abs().max()) > _UNTRAINED_NORM for w in norms)

    def run(self, rows: tuple[Row, ...], fill: int | None = None) -> Pass:
        """A right-padded batch, with `fill` under the mask. Self-tests share their passes."""
        if (rows, fill) not in self._passes:
            with torch.no_grad():
                output = self._call(rows, fill=fill, output_hidden_states=True)
            states = getattr(output, "decoder_hidden_states", None) or output.hidden_states
            loss = getattr(output, "loss", None)
            self._passes[rows, fill] = Pass(
                states[-1].float().cpu(),
                {each.shape[-1] for each in states},
                output.logits.float().cpu() if self.kind else None,
                None if loss is None else loss.item(),
            )
        return self._passes[rows, fill]

    def _call(
        self,
        rows: Sequence[Row],
        *,
        fill: int | None = None,
        labels: Row | None = None,
        with_loss: bool = True,
        **more: Any,
    ) -> Any:
        mask = self._mask(rows)
        ids = torch.full(mask.shape, self.pad_id if fill is None else fill)
        ids[mask.bool()] = torch.tensor([id for row in rows for id in row])
        inputs = {"input_ids": ids, "attention_mask": mask}
        if self.kind and with_loss:
            inputs["labels"] = (
                torch.tensor([labels]) if labels else ids.masked_fill(mask == 0, -100)
            )
        elif self.is_seq2seq:
            inputs["decoder_input_ids"] = ids
        if self._lacks_start_id:
            shifted = inputs["labels"].roll(1, dims=1)
            shifted[:, 0] = self.pad_id
            inputs["decoder_input_ids"] = shifted.masked_fill(shifted < 0, self.pad_id)
        if "use_cache" in self._parameters:
            more["use_cache"] = False
        if "attention_mask" not in self._parameters and "kwargs" not in self._parameters:
            del inputs["attention_mask"]
        autocast = WEIGHT_DTYPES.get(self.dtype.removesuffix("-mixed"))
        device_type = self.device.partition(":")[0]
        with torch.autocast(device_type, autocast, enabled=self.dtype.endswith("-mixed")):
            on_device = {key: each.to(self.device) for key, each in inputs.items()}
            return self.model(**on_device, return_dict=True, **more)

    def _token_losses(self, row: Row, labels: Row | None = None) -> torch.Tensor:
        """From the logits, so that it does not rest on the model's own loss."""
        with torch.no_grad():
            output = self._call([row], labels=labels, with_loss=self.is_seq2seq)
        logits = output.logits[0].float().cpu()
        targets = torch.tensor(labels or row)
        if self.kind == "decoder":
            logits, targets = logits[:-1], targets[1:]
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none")[targets >= 0]

    def _masked_loss(self, row: Row, mask_id: int | None) -> float:
        if mask_id is None or mask_id >= self.vocab_rows:
            raise NotApplicableError("its tokenizer has no mask token")
        hidden = range(3, len(row) - 1, 5)
        masked = tuple(mask_id if at in hidden else id for at, id in enumerate(row))
        labels = tuple(id if at in hidden else -100 for at, id in enumerate(row))
        return self._token_losses(masked, labels).mean().item()

    def _filling_loss(self, row: Row, tokenizer: Tokenizer) -> float:
        """A T5 that was only pretrained fills gaps, and has never learnt to repeat its input."""
        gaps = dict(zip(range(3, len(row) - 1, 7), range(100), strict=False))
        marks = {at: tokenizer.vocabulary.get(f"<extra_id_{n}>") for at, n in gaps.items()}
        if None in marks.values():
            return math.inf
        masked = tuple(marks.get(at) or id for at, id in enumerate(row))
        labels = tuple(id for at in gaps for id in (masked[at], row[at]))
        return self._token_losses(masked, labels)[1::2].mean().item()

    def _is_gradient_finite(self, row: Row) -> bool:
        """Of the embedded tokens alone: every layer's gradient flows there, and it is small."""
        embedded: list[torch.Tensor] = []

        def keep(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        with self.embedding.register_forward_hook(keep), torch.enable_grad():
            (gradient,) = torch.autograd.grad(self._call([row]).loss, embedded[0])
        return bool(gradient.float().square().sum().isfinite())

    def _require_head(self) -> None:
        if not self.kind:
            raise NotApplicableError("it has no language head")

    def _declared(self, role: str) -> int | None:
        id = self._tokenizer.id_of(role) if self._tokenizer else None
        id = getattr(self.config, f"{role}_token_id", None) if id is None else id
        return id if isinstance(id, int) else None

    def _special(self, role: str) -> int | None:
        id = self._declared(role)
        return id if id is not None and 0 <= id < self.vocab_rows else None

    def _random_ids(self, count: int) -> list[int]:
        """Of common tokens: control tokens come before them, and poorly trained ones after."""
        rows = self.vocab_rows
        pool, draw = range(rows // 50, max(rows // 10, min(rows, 256))), random.Random(0)
        return draw.sample(pool, count) if count <= len(pool) else draw.choices(pool, k=count)

    @property
    def _positions(self) -> int:
        limit = getattr(self.config, "max_position_embeddings", None)
        return max(limit - 2, 2) if isinstance(limit, int) and limit > 0 else 512  # RoBERTa's two

    @cached_property
    def _lacks_start_id(self) -> bool:
        """Without it, an encoder-decoder cannot make its decoder's input from the labels."""
        if self.kind != "seq2seq":
            return False
        try:
            self.model.prepare_decoder_input_ids_from_labels(torch.ones(1, 2, dtype=torch.long))
        except Exception as error:
            return "decoder_start_token_id" in str(error)
        return False

    @cached_property
    def _parameters(self) -> Any:
        return inspect.signature(self.model.forward).parameters

    @staticmethod
    def _mask(rows: Sequence[Row]) -> torch.Tensor:
        lengths = torch.tensor([len(row) for row in rows])
        return (torch.arange(int(lengths.max())) < lengths[:, None]).long()


def difference(ours: Pass, reference: Pass, tokens: int) -> Reading:
    """Of the first row: the relative L2 error of hidden states, and the predictions' mean KL."""
    found, wanted = ours.hidden[0, :tokens], reference.hidden[0, :tokens]
    error = ((found - wanted).norm() / wanted.norm().clamp(min=1e-30)).item()
    if ours.logits is None or reference.logits is None:
        return {"error": error, "kl": None}
    log_q, log_p = (each[0, :tokens].log_softmax(-1) for each in (ours.logits, reference.logits))
    return {"error": error, "kl": (log_p.exp() * (log_p - log_q)).nansum(-1).mean().item()}


def _kind(model: Any) -> str | None:
    """`decoder`, `seq2seq` or `masked`; None without a language head."""
    name = type(model).__name__
    if name.endswith("ForMaskedLM"):
        return "masked"
    if not re.search("CausalLM|LMHead|ConditionalGeneration|MTModel|ImageTextToText", name):
        return None
    return "seq2seq" if getattr(model.config, "is_encoder_decoder", False) else "decoder"
