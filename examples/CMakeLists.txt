add_executable(train_example train.cc)
target_link_libraries(train_example PRIVATE ema_sidecar::client ema_sidecar::torch)
