"""The quickstart under Lightning: python -m examples.with_lightning"""

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor
from torch.utils.data import DataLoader

from uda_integrations.lightning import Adaptation

from .quickstart import BATCH_SIZE, build_model, load_datasets


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = build_model()

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


def main(epochs: int = 60, output_directory: str = "runs/lightning") -> float:
    lightning.seed_everything(0)
    source, target = (
        DataLoader(dataset, BATCH_SIZE, shuffle=True, drop_last=True) for dataset in load_datasets()
    )
    classifier = Classifier()
    callbacks: list[lightning.Callback] = [Adaptation(target)]
    trainer = lightning.Trainer(
        max_epochs=epochs,
        callbacks=callbacks,
        logger=CSVLogger(output_directory),
        log_every_n_steps=7,
    )
    trainer.fit(classifier, source)
    images, labels = load_datasets()[1].tensors
    return (classifier.model.eval()(images).argmax(dim=1) == labels).float().mean().item()


if __name__ == "__main__":
    print(f"Target accuracy {main():.1%}")
