"""The oracle is Lightning's own strategy for one device."""

import pytest
import torch

import torchrelay as tr
from tests.integrations import mixing

pytestmark = pytest.mark.slow


@pytest.fixture
def lit():
    from tests.integrations import lit

    return lit


def everything(lit, strategy, parallelize=lambda model: model, **settings):
    torch.manual_seed(0)
    model, trainer = parallelize(lit.Classifier()), lit.trainer(strategy, **settings)
    trainer.fit(model, lit.loader(shuffle=True), lit.loader())
    logged = dict(trainer.callback_metrics)
    scores = [run(model, lit.loader(), verbose=False) for run in (trainer.validate, trainer.test)]
    assert scores[0][0]["samples"] == 17
    return model.state_dict(), logged, scores, trainer.predict(model, lit.loader())


@pytest.mark.parametrize("options", [{"devices": 2}, {"devices": 1, "micro_batch_size": 2}], ids=str)
def test_fit_validate_test_and_predict(lit, options):
    torch.testing.assert_close(everything(lit, lit.RelayStrategy(**options)), everything(lit, "auto"))


def test_a_parallelized_module_in_the_stock_strategy_knows_the_step(lit):
    torch.testing.assert_close(everything(lit, "auto", lambda model: tr.parallelize(model, 2)), everything(lit, "auto"))


def test_mixed_precision_and_the_trainers_devices(lit):
    found = everything(lit, lit.RelayStrategy(), precision="bf16-mixed", devices=2)
    torch.testing.assert_close(found, everything(lit, "auto", precision="bf16-mixed"), rtol=0.05, atol=0.05)
    assert found[-1][0].dtype == torch.bfloat16


def test_several_optimizers_on_named_children(lit):
    states = []
    for strategy in "auto", lit.RelayStrategy(2, modules=["generator", "critic"]):
        torch.manual_seed(0)
        lit.trainer(strategy).fit(model := lit.Adversaries(), lit.loader())
        states.append(model.state_dict())
    torch.testing.assert_close(*states)
    assert "forward" not in vars(model.critic)


def test_a_checkpoint_goes_on_with_the_same_bits_on_another_count(lit, tmp_path):
    expected = lit.with_dropout(tmp_path / "two", 2)
    found = lit.with_dropout(tmp_path / "one", 1, tmp_path / "two/epoch=0.ckpt")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    plain = lit.Classifier.load_from_checkpoint(tmp_path / "one/epoch=2.ckpt")
    torch.testing.assert_close(plain.state_dict(), expected[0], rtol=0, atol=0)


def test_a_step_that_goes_round_the_parallelized_module_warns(lit):
    with pytest.warns(tr.TorchrelayWarning) as given:
        lit.trainer(lit.RelayStrategy(2)).fit(lit.Adversaries(), lit.loader())
    assert sum("training_step ran on one device" in str(warning.message) for warning in given) == 1


def test_logging_inside_forward_sees_the_whole_batch(lit):
    class Chatty(lit.Classifier):
        def forward(self, x):
            self.log("largest", (scores := super().forward(x)).max(), on_epoch=True, batch_size=len(x))
            return scores

    logged = []
    for strategy in "auto", lit.RelayStrategy(2, micro_batch_size=2):
        torch.manual_seed(0)
        with mixing.repairing():
            (trainer := lit.trainer(strategy)).fit(Chatty(), lit.loader(), lit.loader())
        logged.append(trainer.callback_metrics)
    assert "largest_epoch" in logged[0]
    torch.testing.assert_close(*logged)


def test_mistakes_are_named(lit):
    with pytest.raises(tr.UsageError, match="micro_batch"):
        lit.RelayStrategy(micro_batch=2)
    with pytest.raises(tr.UsageError, match=r"'encoder'.*generator, critic"):
        lit.trainer(lit.RelayStrategy(modules="encoder")).fit(lit.Adversaries(), lit.loader())
