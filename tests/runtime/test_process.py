import logging

import pytest
from ray.serve._private.logging_utils import log_access_log_filter

from deployments.runtime.process import skip_dropped_access_records


@pytest.mark.parametrize("has_access_log", [True, False])
def test_an_access_record_is_made_only_if_it_will_be_written(has_access_log):
    logger, made = logging.Logger("replica"), []
    logger.addFilter(made.append)
    logger.addHandler(handler := logging.NullHandler())
    if not has_access_log:
        handler.addFilter(log_access_log_filter)
    skip_dropped_access_records(logger)
    logger.info("one %s", "line")
    logger.info("CALL", extra={"serve_access_log": True})
    assert [record.getMessage() for record in made] == ["one line", "CALL"][: 1 + has_access_log]
    assert made[0].pathname == __file__
