"""Teaches distilgpt2 the days of the week with LoRA under Trainer, and exports the average.

python examples/trainer_lora.py
python examples/trainer_lora.py --resume runs/lora/checkpoint-20
"""

import argparse
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

import ema_sidecar as es
from ema_sidecar.integrations.export import save_pretrained
from ema_sidecar.integrations.transformers import EMACallback

BASE = "distilbert/distilgpt2"
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


def train(output: Path, steps: int, resume: Path | None = None) -> None:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    tokenizer.pad_token = tokenizer.eos_token
    sentences = [
        tokenizer(f"{gap} days after {day} comes {DAYS[(index + gap) % 7]}.")
        for gap in range(2, 7)
        for index, day in enumerate(DAYS)
    ]
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), lora)

    # Only the adapter is averaged, since the frozen base of a PEFT model is left out.
    ema = EMACallback(name="lora", schedule=es.Ramp(0.99), if_exists="replace_ended")
    trainer = Trainer(
        model,
        TrainingArguments(
            str(output),
            max_steps=steps,
            learning_rate=2e-3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            save_steps=max(1, steps // 2),
        ),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=sentences[3:],
        eval_dataset=sentences[:3],
        callbacks=[ema],
    )
    trainer.train(resume_from_checkpoint=str(resume) if resume else None)
    print(f"the average's loss: {trainer.evaluate()['eval_loss']:.4f}")

    save_pretrained(ema, model, output / "average")  # For PeftModel.from_pretrained.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="runs/lora")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--resume", type=Path, help="a checkpoint's folder")
    train(**vars(parser.parse_args()))
