groups:
  - name: ckptd
    rules:
      - alert: CkptdStoreFailing
        expr: ckptd_store_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't use its store"
          description: "Checkpoints stay in the buffer until it is full, and then training waits. `ckptd status` has the error."

      - alert: CkptdFlushBehind
        expr: ckptd_at_risk_oldest_seconds > 1800
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A checkpoint has been only in the memory of {{ $labels.instance }} for over 30 minutes"
          description: "The store is slower than the saves, or a rank or node holds the checkpoint up. The dashboard says which."

      - alert: CkptdNoRecentCheckpoint
        expr: ckptd_run_unsaved_seconds > 7200
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.run }} has had no durable checkpoint for over 2 hours"
          description: "A failure now would cost that much work. Set the threshold to what you can afford."

      - alert: CkptdTrainersGone
        expr: ckptd_run_connected_ranks == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The trainers of run {{ $labels.run }} have died on {{ $labels.instance }}, and are not back"
          description: "What they had buffered is safe while this sidecar's buffer lasts. Their own log has the cause."

      - alert: CkptdCheckpointFailed
        expr: increase(ckptd_checkpoints_total{outcome=~"failed|incomplete"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A checkpoint on {{ $labels.instance }} will never be durable"
          description: "The sidecar's log has the step and the cause."

      - alert: CkptdSuspectCheckpoint
        expr: ckptd_run_suspect == 1
        labels: {severity: critical}
        annotations:
          summary: "The newest checkpoint of run {{ $labels.run }} is suspect"
          description: "It has NaN or Inf, or its replicas differ. `ckptd show RUN` names the tensors, and `ckptd rollback RUN healthy` goes back."

      - alert: CkptdDamagedData
        expr: increase(ckptd_damaged_reads_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has met damaged checkpoint data"
          description: "`ckptd verify RUN` names the objects, and the checkpoints that they affect."

      - alert: CkptdTrainingWaits
        expr: ckptd_buffer_waiting_saves > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Training waits for room in the buffer of {{ $labels.instance }}"
          description: "Raise --buffer-size, set --spill-dir, save less often, or set persist_every."

      - alert: CkptdRunFailing
        expr: ckptd_run_failing == 1 unless on (instance) ckptd_store_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.run }} is held up on {{ $labels.instance }}"
          description: "A node does not answer, retention fails, the job is fenced, or its last checkpoint is damaged or gone. `ckptd status` says which."

      - alert: CkptdSidecarDown
        expr: up == 0 and on (job, instance) max_over_time(ckptd_build_info[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The sidecar on {{ $labels.instance }} does not answer"
          description: "Its trainers wait for it. Restart it on the same buffer, and nothing is lost."
