import io.trino.plugin.iceberg.IcebergPlugin;
import io.trino.server.testing.TestingTrinoServer;
import java.util.Map;

/** A one-node Trino with the Iceberg connector. Argument: the port. */
public class LoopbackTrino {
  public static void main(String[] args) throws Exception {
    var server = TestingTrinoServer.builder().setProperties(Map.of("http-server.http.port", args[0])).build();
    server.installPlugin(new IcebergPlugin());
    System.out.println("Iceberg connector ready");
    Thread.currentThread().join();
  }
}
