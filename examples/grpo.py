"""Train a model to pick the right tool with TRL's GRPO, under the mask.

    pip install trl
    python examples/grpo.py --steps 20

Every sample is a valid call, so the reward is about the choice alone, and no step is spent on
syntax. The loss has to use the same distribution as the samples, which `mask.logprobs` gives.
"""

import argparse
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer  # type: ignore[attr-defined]

from masking import Choice, ToolMask, Turn


def lights(on: bool) -> None:
    """Switch the lights."""


def blinds(up: bool) -> None:
    """Move the blinds."""


CHOICE = Choice.required(max_calls=1)
REQUESTS = [
    ("It's too dark to read, and it's night outside.", "lights", {"on": True}),
    ("The sun is in my eyes.", "blinds", {"up": False}),
    ("I'd like to see the garden.", "blinds", {"up": True}),
    ("The lamp keeps me awake.", "lights", {"on": False}),
]
# Samples must come from the masked distribution itself, whatever the model's own settings are.
SAMPLING: dict[str, Any] = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}


class MaskedGRPOTrainer(GRPOTrainer):
    """GRPO's clipped objective, averaged over tokens and with no KL term, as TRL's default is."""

    args: GRPOConfig
    model: Any

    def __init__(self, model: Any, mask: ToolMask, choice: Choice, **options: Any) -> None:
        super().__init__(model, rollout_func=lambda prompts, _: self.sample(prompts), **options)
        self.mask, self.choice = mask, choice

    def sample(self, prompts: list[Any]) -> dict[str, Any]:
        """A turn for each prompt. A prefill isn't sampled, so there is none."""
        turns = self.mask.generate(
            self.model,
            prompts,
            self.choice,
            prefill=False,
            logprobs=True,
            max_new_tokens=self.args.max_completion_length,
            **SAMPLING,
        )
        shown = (self.mask.prompt(one, self.choice, prefill=False) for one in prompts)
        return {
            "prompt_ids": [inputs["input_ids"][0].tolist() for inputs in shown],
            "completion_ids": [turn.ids for turn in turns],
            "logprobs": [[token.masked for token in turn.logprobs] for turn in turns],
            "turns": turns,  # TRL hands other keys to the reward functions.
        }

    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> torch.Tensor:
        written = inputs["completion_mask"]
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        attended = torch.cat([inputs["prompt_mask"], written], 1)
        logits = model(
            input_ids=ids,
            attention_mask=attended,
            position_ids=(attended.cumsum(1) - 1).clamp(min=0),
            logits_to_keep=written.shape[1] + 1,
        ).logits
        logprobs = self.mask.logprobs(logits, ids, self.choice, attention_mask=attended)
        ratio = (logprobs - inputs["sampling_per_token_logps"]).exp()
        clipped = ratio.clamp(1 - self.args.epsilon, 1 + self.args.epsilon)
        advantages = inputs["advantages"][:, None]
        gains = torch.minimum(ratio * advantages, clipped * advantages)
        tokens = inputs["num_items_in_batch"] / self.accelerator.num_processes
        loss: torch.Tensor = -(gains * written).sum() / tokens
        return loss


def reward(turns: list[Turn], request: list[int], **_: Any) -> list[float]:
    """Half for the right tool, and half for its right arguments."""
    return [
        sum((call.name == name) * (1 + (call.arguments == arguments)) / 2 for call in turn.calls)
        for turn, (_, name, arguments) in zip(turns, (REQUESTS[n] for n in request), strict=True)
    ]


def trainer(model: Any, tokenizer: Any, **settings: Any) -> MaskedGRPOTrainer:
    rows = [
        {"prompt": [{"role": "user", "content": text}], "request": number}
        for number, (text, *_) in enumerate(REQUESTS)
    ]
    defaults: dict[str, Any] = {
        "num_generations": 4,
        "per_device_train_batch_size": 16,
        "max_completion_length": 64,
        "learning_rate": 1e-5,
        "logging_steps": 1,
        "bf16": False,
    }
    return MaskedGRPOTrainer(
        model,
        ToolMask(tokenizer, [lights, blinds], faithful=False),
        CHOICE,
        reward_funcs=reward,
        args=GRPOConfig(**defaults | settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", default="grpo", help="the folder for checkpoints")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    trainer(model, tokenizer, max_steps=args.steps, output_dir=args.out).train()


if __name__ == "__main__":
    main()
