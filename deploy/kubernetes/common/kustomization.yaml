# What every pod has: the image, scratch space, and the restricted Pod Security Standard.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  # Change these to the registry that you push to.
  - {name: recallbench, newName: recallbench, newTag: 0.2.0}
labels:
  - pairs: {app.kubernetes.io/name: recallbench}
    includeTemplates: true
patches:
  - target: {kind: Deployment|Job}
    patch: |
      - {op: add, path: /spec/template/spec/automountServiceAccountToken, value: false}
      - {op: add, path: /spec/template/spec/enableServiceLinks, value: false}
      - op: add
        path: /spec/template/spec/securityContext
        value: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      - op: add
        path: /spec/template/spec/containers/0/securityContext
        value: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: tmp, mountPath: /tmp}}
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: tmp, emptyDir: {sizeLimit: 1Gi}}}
  # A Service takes connections only once a pod is ready, and building an index can take hours.
  - target: {kind: Job}
    patch: |
      - op: add
        path: /spec/template/spec/initContainers
        value:
          - name: wait-for-target
            image: recallbench
            command:
              - python
              - -c
              - import grpc, sys; grpc.channel_ready_future(grpc.insecure_channel(sys.argv[1], [("grpc.max_reconnect_backoff_ms", 2000)])).result(86400)
              - $(TARGET)
            envFrom:
              - configMapRef: {name: recallbench-run}
            resources:
              requests: {cpu: 100m, memory: 128Mi}
              limits: {cpu: 500m, memory: 128Mi}
            securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
