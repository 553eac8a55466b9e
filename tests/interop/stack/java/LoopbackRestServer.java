package org.apache.iceberg.rest;

import java.net.InetSocketAddress;
import java.util.HashMap;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.CatalogUtil;
import org.eclipse.jetty.ee10.servlet.ServletContextHandler;
import org.eclipse.jetty.http.UriCompliance;
import org.eclipse.jetty.server.HttpConnectionFactory;
import org.eclipse.jetty.server.Server;

/**
 * Hosts Iceberg's own REST servlet. Its stock launcher listens on every interface and turns away names with a slash.
 * Arguments: the port, then catalog properties as key=value.
 */
public class LoopbackRestServer {
  public static void main(String[] args) throws Exception {
    Map<String, String> properties = new HashMap<>();
    for (int i = 1; i < args.length; i++) {
      String[] pair = args[i].split("=", 2);
      properties.put(pair[0], pair[1]);
    }
    var catalog = CatalogUtil.buildIcebergCatalog("interop", properties, new Configuration());
    var adapter = new RESTServerCatalogAdapter(new RESTCatalogServer.CatalogContext(catalog, properties));

    var handler = new ServletContextHandler();
    handler.addServlet(new RESTCatalogServlet(adapter), "/*");
    handler.getServletHandler().setDecodeAmbiguousURIs(true);

    var server = new Server(new InetSocketAddress("127.0.0.1", Integer.parseInt(args[0])));
    var http = server.getConnectors()[0].getConnectionFactory(HttpConnectionFactory.class);
    http.getHttpConfiguration().setUriCompliance(UriCompliance.UNSAFE);
    server.setHandler(handler);
    server.start();
    server.join();
  }
}
