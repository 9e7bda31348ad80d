apiVersion: ray.io/v1
kind: RayService
metadata:
  name: baton
spec:
  upgradeStrategy: {type: NewCluster}
  # After an upgrade, the old cluster lives this long to finish its streams. Baton drains for up to 900 s.
  rayClusterDeletionDelaySeconds: 960
  excludeHeadPodFromServeSvc: true
  # KubeRay's service selects every worker pod. Naming the target port limits it to the pods that declare that port.
  serveService:
    spec:
      ports: [{name: serve, port: 8000, targetPort: serve}]
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: baton
        import_path: serve_app:build_app
        args:
          model_applications: model-*
          store: postgresql://  # The PG* variables name the database.
          stages:  # The resource `front`, which only the CPU group has, keeps these stages off the GPU pods.
            Ingress:
              autoscaling: {min_replicas: 2}
              actor_options: &front {num_cpus: 1, resources: {front: 1}}
            Preprocess: {autoscaling: {min_replicas: 2}, actor_options: *front}
            Postprocess: {autoscaling: {min_replicas: 2}, actor_options: *front}
        deployments:
          - {name: Ingress, max_replicas_per_node: 1, user_config: {key_limits: {}}}
          - {name: Preprocess, max_replicas_per_node: 1}
          - {name: Postprocess, max_replicas_per_node: 1}
      - name: model-qwen
        import_path: serve_app:build_model
        route_prefix: null
        args:
          source: Qwen/Qwen3-8B
          name: qwen
          engine: vllm
          engine_args: {max_model_len: 32768}
          autoscaling: {min_replicas: 1, max_replicas: 4}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      # Ray uses autoscaler v2 anyway. Naming it makes KubeRay replace a pod whose Ray node has stopped, as that
      # autoscaler expects.
      version: v2
      idleTimeoutSeconds: 120
      # The other containers that KubeRay adds copy the Ray container's security context, but the autoscaler's does not.
      securityContext: &confined {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
    gcsFaultToleranceOptions:
      redisAddress: redis:6379
      redisPassword:
        valueFrom: {secretKeyRef: {name: baton-secrets, key: REDIS_PASSWORD}}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}
      template:
        metadata:
          # Do not set `app.kubernetes.io/name` here, because baton-head-svc selects on KubeRay's own value for it.
          labels: {app.kubernetes.io/part-of: baton, app.kubernetes.io/component: head}
        spec:
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: baton
              securityContext: *confined
              envFrom: &environment
                - configMapRef: {name: baton-environment}
                - secretRef: {name: baton-secrets}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: 2, memory: 8Gi}
                limits: {memory: 8Gi}
              volumeMounts:
                - &cache_mount {name: models, mountPath: /models}
          volumes:
            - &cache {name: models, persistentVolumeClaim: {claimName: baton-models}}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 16
        rayStartParams: {resources: '"{\"front\": 4}"'}
        template:
          metadata:
            labels: {app.kubernetes.io/part-of: baton, app.kubernetes.io/name: baton, app.kubernetes.io/component: cpu}
          spec:
            securityContext: *user
            terminationGracePeriodSeconds: 1860
            topologySpreadConstraints:
              - maxSkew: 1
                topologyKey: kubernetes.io/hostname
                whenUnsatisfiable: ScheduleAnyway
                labelSelector: {matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: cpu}}
            containers:
              - name: ray-worker
                image: baton
                securityContext: *confined
                envFrom: *environment
                ports: &serve_port [{name: serve, containerPort: 8000}]
                resources:
                  requests: {cpu: 4, memory: 8Gi}
                  limits: {cpu: 4, memory: 8Gi}
                lifecycle: &drain
                  preStop:
                    exec:
                      # Serve moves the replicas off a draining node. Of the 1,800 s, half are for their
                      # replacements to start and half for their replies to finish.
                      command: [python, -m, serve_app.cli.drain, --seconds=1800, --without-head=120]
                volumeMounts:
                  - *cache_mount
                  - {name: keys, mountPath: /keys, readOnly: true}
            volumes:
              - *cache
              - {name: keys, secret: {secretName: baton-keys}}
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata:
            labels: {app.kubernetes.io/part-of: baton, app.kubernetes.io/name: baton, app.kubernetes.io/component: gpu}
          spec:
            securityContext: *user
            terminationGracePeriodSeconds: 1860
            enableServiceLinks: false  # A service named `vllm` would set VLLM_PORT to a URL, which stops vLLM.
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: baton
                securityContext: *confined
                envFrom: *environment
                ports: *serve_port
                resources:
                  limits: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 1}
                lifecycle: *drain
                volumeMounts:
                  - *cache_mount
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              - *cache
              - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 32Gi}}
