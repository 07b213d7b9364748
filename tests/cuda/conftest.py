from mock_h100.card import is_mock

collect_ignore_glob = [] if is_mock() else ["*.py"]
