import pytest

from maskrcnn_benchmark.config import default_config, load_config, paths_catalog
from maskrcnn_benchmark.config.imports import load_catalog
from maskrcnn_benchmark.errors import InputError


def catalog_at(path):
    return load_catalog(load_config(None, ["PATHS_CATALOG", path]))


def test_the_default_is_the_module_that_scripts_import_and_patch():
    assert load_catalog(default_config()) is paths_catalog


def test_a_users_own_catalog(write):
    path = write("class DatasetCatalog:\n    DATA_DIR = 'mine'", "catalog.py")
    assert catalog_at(path).DatasetCatalog.DATA_DIR == "mine"


@pytest.mark.parametrize("slash", "/\\")
def test_a_config_saved_by_another_install_gets_the_built_in_catalog(slash):
    path = slash.join(["gone", "maskrcnn_benchmark", "config", "paths_catalog.py"])
    assert catalog_at(path) is paths_catalog


def test_a_missing_catalog_is_named():
    with pytest.raises(InputError, match="PATHS_CATALOG is gone.py"):
        catalog_at("gone.py")


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean coco_2017_train"):
        paths_catalog.DatasetCatalog.get("coco2017_train")
    with pytest.raises(InputError, match="Did you mean ImageNetPretrained/MSRA/R-50"):
        paths_catalog.ModelCatalog.get("ImageNetPretrained/MSRA/R50")
