"""Hugging Face's Trainer on a tiny Llama that is built from a config."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (64, 16))]
arguments = TrainingArguments(
    output_dir="checkpoints",
    max_steps=10**5,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
)
Trainer(model=LlamaForCausalLM(config), args=arguments, train_dataset=samples).train()
