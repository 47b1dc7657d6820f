"""Run by a Python that has torch and PEFT: `in_transformers.py BASE INPUTS.npz OUT.npz [EXPORT ...]`.

It saves the logits of each export, by its folder's name. For a folder that does not exist, it first has PEFT make a
random adapter there.
"""

import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

base, given, out, *exports = sys.argv[1:]
inputs, logits = {name: torch.from_numpy(array) for name, array in np.load(given).items()}, {}
kind = transformers.AutoModelForImageTextToText if "pixel_values" in inputs else transformers.AutoModelForCausalLM
for folder in map(Path, exports):
    is_whole = (folder / "config.json").exists()
    model, report = kind.from_pretrained(folder if is_whole else base, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], report
    if not folder.exists():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        (model := peft.get_peft_model(model, config)).save_pretrained(folder)
    elif not is_whole:
        model = peft.PeftModel.from_pretrained(model, folder)
    with torch.no_grad():
        logits[folder.name] = model.eval()(**inputs).logits.numpy()
np.savez(out, **logits)
