"""The parts from which MapReduce and GridBatch build their stages."""
