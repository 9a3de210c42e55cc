import pytest
import torch

MODELS = ["distilbert/distilgpt2", "google-t5/t5-small"]


def on_both(job, name):
    return job(name, "cpu")[0], job(name, "hpu", gaudi=True)[0]


@pytest.fixture(scope="module")
def generated(job):
    return on_both(job, "generate")


@pytest.fixture(scope="module")
def trained(job):
    return on_both(job, "trainer")


@pytest.mark.parametrize("search", ["greedy", "beams"])
@pytest.mark.parametrize("model", MODELS)
def test_generate_gives_cpus_tokens(generated, model, search):
    cpu, fake = generated
    assert fake[model]["device"] == "hpu"
    assert fake[model][search] == cpu[model][search]


@pytest.mark.parametrize("model", MODELS)
def test_sampling_repeats_under_a_seed(generated, model):
    first, second = generated[1][model]["samples"]
    assert first == second


def test_a_pipeline_gives_cpus_text(generated):
    cpu, fake = generated
    assert fake["pipeline"] == {"device": "hpu", "text": cpu["pipeline"]["text"]}


def test_trainer_picks_the_device_and_trains_in_bf16_as_on_cpu(trained):
    cpu, fake = (each["plain"] for each in trained)
    assert (fake["device"], set(fake["dtypes"])) == ("hpu", {"torch.bfloat16"})
    # The two autocast policies keep different ops in float32.
    assert fake["losses"] == pytest.approx(cpu["losses"], abs=0.01)
    assert fake["losses"][-1] < fake["losses"][0] - 0.2


def test_trainer_resumes_bit_for_bit(trained):
    whole, resumed = trained[1]["whole"], trained[1]["resumed"]
    assert (len(whole["dtypes"]), len(resumed["dtypes"])) == (16, 10)  # forward passes: it did resume
    assert resumed["losses"] == whole["losses"]
    torch.testing.assert_close(resumed["weights"], whole["weights"], rtol=0, atol=0)


def test_a_resnet_under_autocast_matches_cpu(job):
    cpu, fake = on_both(job, "resnet")
    assert (fake["device"], fake["values"]["logits"].dtype) == ("hpu", torch.bfloat16)
    torch.testing.assert_close(fake["values"], cpu["values"], rtol=0, atol=0)


def test_a_mixture_of_experts_matches_cpu(job):
    cpu, fake = on_both(job, "experts")
    assert fake["device"] == "hpu"
    torch.testing.assert_close(fake["values"], cpu["values"])


def test_generate_batch_goes_on_past_its_known_race(job):
    cpu, fake = on_both(job, "batches")
    assert fake["tokens"] == cpu["tokens"] and len(fake["tokens"][0]) == 4


def test_the_manuals_examples(run_examples):
    run_examples("transformers")
