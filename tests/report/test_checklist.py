import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.distributions import Normal

from torchregress._utils.configs import choices
from torchregress.distributions import as_law
from torchregress.regions import Box
from torchregress.report import Evidence, Verdict, checklist
from torchregress.report.findings import first_remedy, suggestion


def problems(evidence):
    return {key for key, finding in checklist(evidence).items() if finding.verdict is Verdict.FAIL}


@pytest.mark.parametrize("name", ["gaussian", "three targets", "two modes", "counts", "quantiles", "point"])
def test_a_correct_model_passes(sound, name):
    assert problems(sound(name)) == set()


def test_false_alarms_are_rare_on_few_rows_and_on_many(sound):
    runs = [
        (name, n) for name in ("gaussian", "counts", "quantiles") for n in (30, 100, 3000) for _ in range(6)
    ]
    assert sum(bool(problems(sound(name, n=n))) for name, n in runs) <= 3


@pytest.mark.parametrize(
    ("name", "check", "cure"),
    [
        ("collapsed", "collapse", "beta_nll"),
        ("collapsed quantiles", "collapse", "beta_nll"),
        ("partly collapsed", "collapse", "beta_nll"),
        ("noisy slice", "slices", "beta_nll"),
        ("two modes", "modes", "mdn"),
        ("ignored mode", "modes", "mdn"),
        ("two modes, point", "modes", "mdn"),
        ("diagonal modes", "modes", "mdn"),
        ("overdispersed", "counts", "negative_binomial"),
        ("zeros", "counts", "zero_inflated_poisson"),
        ("heavy tails", "tails", "student_t"),
        ("skewed", "tails", "gamma"),
        ("curved", "residuals", "beta_nll"),
        ("changing noise", "residuals", "gaussian"),
        ("correlated", "dependence", "mdn"),
        ("useless", "scores", "beta_nll"),
    ],
)
def test_a_planted_fault_is_flagged_with_its_cure(faulty, name, check, cure):
    findings = checklist(faulty(name))
    assert findings[check].verdict is Verdict.FAIL
    assert first_remedy(findings) == cure
    assert {name for finding in findings.values() for name in finding.methods} <= set(choices("method"))
    assert (findings["modes"].verdict is Verdict.FAIL) == (check == "modes")


def test_the_bad_slice_is_named(faulty):
    assert "c > 0." in checklist(faulty("noisy slice"))["slices"].text


def test_a_method_is_not_its_own_cure(faulty):
    assert checklist(faulty("two modes", method="mdn"))["modes"].methods == ["sls", "flow"]


def test_only_methods_that_take_the_rows_roles_are_suggested(faulty):
    findings = checklist(faulty("overdispersed", usable=["poisson", "zero_inflated_poisson"]))
    assert {name for finding in findings.values() for name in finding.methods} == {"zero_inflated_poisson"}


def test_declared_facts_steer_the_checks_and_names_do_not(faulty, sound):
    def verdict(key, make, name, **facts):
        return checklist(make(name, **facts))[key].verdict

    assert verdict("tails", faulty, "two modes, point", method="huber") is not Verdict.SKIPPED
    assert verdict("tails", faulty, "two modes, point", robust=True) is Verdict.SKIPPED
    assert verdict("reliability", sound, "quantiles", method="expectile") is Verdict.PASS
    assert verdict("reliability", sound, "quantiles", expectiles=True) is Verdict.SKIPPED
    zeros = torch.randn(300).relu()
    assert checklist(standard(zeros, method="tweedie"))["counts"].verdict is Verdict.NOTE
    assert checklist(standard(zeros, mass_at_zero=True))["counts"].verdict is Verdict.SKIPPED


@pytest.mark.parametrize(
    ("platform", "word", "quoted"),
    [
        ("linux", "dataset.target=[a,b]", "'dataset.target=[a,b]'"),
        ("win32", "dataset.target=['a b',c]", "\"dataset.target=['a b',c]\""),
        ("win32", r"dataset.path=C:\data\a.csv", r"dataset.path=C:\data\a.csv"),
        ("win32", "dataset.path=a & b\\", r'"dataset.path=a & b\\"'),
        ("win32", 'dataset.target=5"', '"dataset.target=5"""'),
    ],
)
def test_a_suggestion_is_quoted_for_this_systems_shell(monkeypatch, platform, word, quoted):
    monkeypatch.setattr("sys.platform", platform)
    assert suggestion("mdn", ["torchregress", word]) == f"torchregress {quoted} method=mdn"


def test_drift_fails_coverage(sound):
    assert "coverage" in problems(sound("point", drift=1.0))


def standard(y, scale=1.0, half_width=1.645, **fields):
    n = len(y)
    law, ends = as_law(Normal(torch.zeros(n, 1), scale)), torch.full((n, 1), half_width)
    return Evidence(torch.randn(n, 2), y, law, Box(-ends, ends), 0.9, None, ["a", "b"], ["y"], **fields)


def test_a_fault_too_small_to_matter_passes_on_many_rows():
    assert problems(standard(torch.randn(20_000), scale=1.04)) == set()


def test_a_badly_covered_group_is_named():
    y = torch.randn(1000) * torch.where(torch.arange(1000) < 60, 3, 1)
    finding = checklist(standard(y, groups=["rare"] * 60 + ["usual"] * 940))["slices"]
    assert "group rare" in finding.text
    assert "calibration.mondrian=true" in finding.text


@pytest.mark.parametrize(("scale", "sound"), [(1.0, True), (0.2, False)])
def test_censored_rows_are_judged_by_what_is_known_of_them(scale, sound):
    y, cut = torch.randn(2, 800)
    found = problems(standard(y.minimum(cut), scale, upper=y.where(y < cut, torch.inf)))
    assert found == set() if sound else "collapse" in found


@pytest.mark.parametrize(
    ("draw", "method"),
    [(lambda: torch.poisson(torch.ones(300)), "poisson"), (lambda: torch.randn(300).relu(), "tweedie")],
)
def test_counts_and_zeros_given_to_a_gaussian_get_a_note(draw, method):
    finding = checklist(standard(draw()))["counts"]
    assert (finding.verdict, finding.methods[0]) == (Verdict.NOTE, method)


@pytest.mark.parametrize(("growth", "verdict"), [(1.0, Verdict.NOTE), (2.0, Verdict.PASS)])
def test_regions_should_grow_far_from_the_data(growth, verdict):
    evidence = standard(
        torch.randn(50), half_width=1.0, distant=lambda: {4.0: torch.full((9,), 2 * growth).log()}
    )
    assert checklist(evidence)["ood"].verdict is verdict


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 60), st.sampled_from([0.0, 1e-9, 1.0, 1e9]), st.booleans())
def test_any_rows_get_readable_findings(n, scale, whole):
    y = scale * (torch.randn(n).round().abs() if whole else torch.randn(n))
    assert not any("nan" in finding.text.split() for finding in checklist(standard(y)).values())


@pytest.mark.parametrize("declared", [False, True])
def test_calibration_by_group_is_advised_for_declared_groups_alone(faulty, declared):
    evidence = faulty("noisy slice", n=2000, features=["group a", "group b", "group c", "group d"])
    noisy = evidence.x[:, 2] > 0.85
    if declared:
        evidence.groups = noisy.tolist()
        evidence.x[:, 2] = 0
    else:
        evidence.x[:, 2] = noisy
    finding = checklist(evidence)["slices"]
    assert finding.verdict is Verdict.FAIL
    assert ("mondrian" in finding.text) == declared
