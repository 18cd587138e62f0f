"""Train a LoRA, and prove that the adapter moved while the base stayed as it was."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import rxhash

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
model = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

with rxhash.watch(model, optimizer, background=True) as watch:
    for _ in range(5):
        tokens = torch.randint(256, (4, 16))
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    watch.assert_moved("*.lora_B.*")
    watch.assert_frozen("*.base_layer.*")
    print(f"The adapter moved and the base stayed frozen. Step 5 is {watch.latest}")
