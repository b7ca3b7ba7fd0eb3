"""The table of signatures is what `onnx.defs` says. Run this module to write it anew."""

import json

import pytest
from onnx import defs, helper

from fastfx.onnx import kernels
from fastfx.onnx.rules.signatures import TABLE, Signature, signature

FIXED_TYPES = {"tensor(int64)": "int64", "tensor(int32)": "int32", "tensor(float)": "float32"}


def describe(schema):
    if schema.deprecated:
        return None
    attributes = dict(sorted(schema.attributes.items()))
    floats = (schema.AttrType.FLOAT, schema.AttrType.FLOATS)
    return Signature(
        inputs={each.name: FIXED_TYPES.get(each.type_str, each.type_str) for each in schema.inputs},
        required=schema.min_input,
        variadic=schema.max_input > len(schema.inputs),
        attributes={name: default_of(each.default_value) for name, each in attributes.items()},
        floats=[name for name, each in attributes.items() if each.type in floats],
        outputs=schema.min_output,
    )


def default_of(attribute):
    value = helper.get_attribute_value(attribute) if attribute.type else None
    return json.loads(json.dumps(value, default=bytes.decode))


def standard_schemas(opset):
    """Return the newest schema of each operator up to an opset."""
    schemas = sorted(defs.get_all_schemas_with_history(), key=lambda each: each.since_version)
    return {s.name: s for s in schemas if not s.domain and s.since_version <= opset}


@pytest.mark.parametrize("opset", range(kernels.OLDEST_OPSET, defs.onnx_opset_version()))
def test_the_table_agrees_with_onnx(opset):
    if opset > kernels.NEWEST_OPSET:
        pytest.skip("this onnx is newer than the kernels")
    for name, schema in standard_schemas(opset).items():
        assert signature(name, opset) == describe(schema), name


def test_an_operator_has_no_signature_before_its_opset():
    assert signature("Gelu", 19) is None
    assert signature("Gelu", 20).attributes == {"approximate": "none"}
    assert signature("Relu", kernels.NEWEST_OPSET + 1) is None


if __name__ == "__main__":
    rows, latest = [], {}
    for opset in range(1, kernels.NEWEST_OPSET + 1):
        for name, schema in standard_schemas(max(opset, 7)).items():
            if latest.get(name, ()) != (fields := describe(schema)):
                latest[name] = fields
                rows.append((name, schema.since_version, json.dumps(fields)))
    TABLE.write_text("".join(f"{name} {since} {fields}\n" for name, since, fields in sorted(rows)))
