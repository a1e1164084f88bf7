"""Exports ResNet-50 to resnet.pt2, and writes its classes' names to labels.txt."""

from pathlib import Path

import torch
from transformers import AutoModelForImageClassification


class Logits(torch.nn.Module):
    def __init__(self, classifier: torch.nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.classifier(image).logits
        return logits


def main() -> None:
    classifier = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    batch = torch.export.Dim("batch", min=1, max=32)
    example = torch.zeros(2, 3, 224, 224)  # torch would take a batch of 1 for a fixed size.
    program = torch.export.export(
        Logits(classifier).eval(), (example,), dynamic_shapes=({0: batch},)
    )
    torch.export.save(program, "resnet.pt2")
    names = [name for _, name in sorted(classifier.config.id2label.items())]
    Path("labels.txt").write_text("\n".join(names) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
