from aiotune.measure.check import ReferenceOutputs as ReferenceOutputs
