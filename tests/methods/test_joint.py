from unittest.mock import patch

from lavis_cl.cli import main
from lavis_cl.methods.joint import Joint
from tests.tiny_runs import TASKS, train


def test_joint_mixes_all_tasks_and_has_no_forgetting_to_report(tmp_path, capsys):
    with patch.object(Joint, "loss", autospec=True, side_effect=Joint.loss) as loss:
        outcome = train(tmp_path / "run", "model.method.name=joint")
    batches = [call.args[1].records for call in loss.call_args_list]
    ids = [record.id for batch in batches for record in batch]
    assert len(set(ids)) == len(ids) == 75 and len({record.task for record in batches[0]}) > 1
    assert [len(row) for row in outcome["matrix"]] == [3] and outcome["training"][0]["tasks"] == TASKS
    assert {key for key, value in outcome["metrics"].items() if value is not None} == {"ap", "faa", "mfn", "gain"}
    assert main(["report", str(tmp_path / "run"), "--out", str(tmp_path / "report")]) == 0
    assert "| Joint " in capsys.readouterr().out
