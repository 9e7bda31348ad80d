"""When the alerts about holding fire, as `promtool` evaluates them."""

import yaml

from tests.support.metrics import promtool
from tests.support.server import ROOT

SERIES = {
    'baton_working_set_tokens{model="full"}': "200x9 90 200x9",
    'baton_kv_capacity_tokens{model="full"}': "100x20",
    'baton_overdue_holds_total{model="full"}': "0+1x20",
    'baton_working_set_tokens{model="spike"}': "50x9 200x2 50x7",
    'baton_kv_capacity_tokens{model="spike"}': "100x20",
    'baton_overdue_holds_total{model="spike"}': "0 5x19",
    'baton_working_set_tokens{model="unscheduled"}': "0x20",
    'baton_kv_capacity_tokens{model="unscheduled"}': "0x20",
}


def test_lasting_overload_fires_the_alerts_and_a_spike_does_not(tmp_path):
    names = ("BatonHoldsOverdue", "BatonOverCapacity")
    check = {
        "expr": 'count by (alertname, model) (ALERTS{alertstate="firing", model!=""})',
        "eval_time": "20m",
        "exp_samples": [{"labels": f'{{alertname="{name}", model="full"}}', "value": 1} for name in names],
    }
    series = [{"series": name, "values": values} for name, values in SERIES.items()]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    rules = str(ROOT / "monitoring" / "alerts.yaml")
    (file := tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [rules], "tests": [test]}))
    promtool("test", "rules", file)
